// Each rank has a clock for its compute, and a queue for each of its links. A transfer joins the queues when the last
// rank that takes part has started it, and a wait moves the rank's clock to its end. Overlap and a pipeline's bubbles
// follow from that alone. Events are taken in order of time, so that the queues are filled in the right order.
// The head of a message between CPUs' hosts leaves without waiting for its receiver, as it does in a real job.
#include "meshgrad/train/planning/internal/replay.h"

#include <algorithm>
#include <deque>
#include <map>
#include <queue>
#include <set>
#include <utility>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/network/message_sizes.h"
#include "meshgrad/train/planning/internal/rates.h"

namespace meshgrad::internal {
namespace {

using planning::Link;
using Kind = Recording::Event::Kind;

enum Reach : std::uint8_t { kWithinHost, kBetweenHosts };

// What a transfer sends over one kind of link.
struct Leg {
  Reach reach;
  double bytes;
  int hops = 1;
};

// One direction of one rank's link. After a pause it lets a burst through, as a token bucket does.
class Queue {
 public:
  // Returns when the last byte has left.
  double send(double now, double bytes, double bandwidth, double burst) {
    const double start = std::max(now, free_at_);
    const double allowed = std::min(burst, allowed_ + (start - free_at_) * bandwidth);
    allowed_ = std::max(0.0, allowed - bytes);
    return free_at_ = start + std::max(0.0, bytes - allowed) / bandwidth;
  }

 private:
  double free_at_ = 0;
  double allowed_ = 0;
};

struct Player {
  struct Transfer {
    int parts_left = 0;  // that wait for another rank to start its side
    double ready = 0;    // when the last rank did
    double end = 0;
  };
  struct Totals {
    double clock = 0;
    double exposed = 0;
  };

  const Recording* recording;
  std::vector<Transfer> transfers;
  std::size_t next = 0;
  bool is_blocked = false;
  Totals now = {};
  Totals step_start = {};
  Totals step_end = {};
  Queue outgoing[2] = {};
  Queue incoming[2] = {};  // only for what comes from ranks that are not played
};

struct Ticket {
  int player;
  int transfer;
};

// One side of a message.
struct Offer {
  Ticket ticket;
  double head_arrives = 0;  // the part that a sender has sent without waiting for the receiver
};

struct Group {
  int members = 0;
  int hosts = 0;
  std::size_t players = 0;
  std::map<int, int> calls_of;               // by player
  std::map<int, std::vector<Ticket>> calls;  // by number, until all the players have started one
  // By sender and receiver: those of one side that the other has not yet matched.
  std::map<std::pair<int, int>, std::deque<Offer>> unmatched;
};

class Replay {
 public:
  Replay(const planning::Machine& machine, std::span<const Recording> recordings)
      : machine_(machine), links_{link_within_host(machine), machine.between_hosts.value_or(Link())} {
    for (const Recording& recording : recordings) {
      player_of_[recording.rank] = static_cast<int>(players_.size());
      players_.push_back({&recording, std::vector<Player::Transfer>(recording.transfers.size())});
    }
  }

  planning::Forecast run() && {
    for (int player = 0; player < std::ssize(players_); ++player) schedule_next(player);
    while (!due_.empty()) {
      const int player = due_.top().second;
      due_.pop();
      take_event(player);
    }
    return result();
  }

 private:
  const TransferWork& work_of(Ticket ticket) const {
    return players_[ticket.player].recording->transfers[ticket.transfer];
  }
  Player::Transfer& state_of(Ticket ticket) { return players_[ticket.player].transfers[ticket.transfer]; }
  int rank_of(Ticket ticket) const { return players_[ticket.player].recording->rank; }
  Reach reach_of(int a, int b) const {
    return host_of(machine_, a) == host_of(machine_, b) ? kWithinHost : kBetweenHosts;
  }
  double bandwidth(Reach reach, TransferKind kind) const {
    return links_[reach].*kCallKinds[static_cast<int>(kind)].bandwidth;
  }
  // The part of a leg's time that the rank's own processor spends on it.
  double busy_seconds(const Leg& leg, TransferKind kind) const {
    return (1 - links_[leg.reach].overlap) * leg.bytes / bandwidth(leg.reach, kind);
  }

  void schedule_next(int index) {
    Player& player = players_[index];
    if (player.next == player.recording->events.size()) return;
    player.now.clock += player.recording->events[player.next].compute_before;
    due_.emplace(player.now.clock, index);
  }

  void take_event(int index) {
    Player& player = players_[index];
    const Recording::Event& event = player.recording->events[player.next];
    if (event.kind == Kind::kStart) {
      start({index, event.transfer});
    } else if (event.kind == Kind::kWait) {
      const Player::Transfer& transfer = player.transfers[event.transfer];
      player.is_blocked = transfer.parts_left > 0;
      if (player.is_blocked) return;
      const double idle = std::max(0.0, transfer.ready - player.now.clock);
      const double exposed = std::max(0.0, transfer.end - player.now.clock - idle);
      player.now = {player.now.clock + idle + exposed, player.now.exposed + exposed};
    } else {
      player.step_start = std::exchange(player.step_end, player.now);
    }
    ++player.next;
    schedule_next(index);
  }

  void start(Ticket ticket) {
    const TransferWork& work = work_of(ticket);
    Player::Totals& now = players_[ticket.player].now;
    const std::vector<Leg> legs = legs_of(ticket);
    if (work.kind == TransferKind::kExchange) {
      start_exchange(ticket, now.clock);
    } else {
      start_collective(ticket, now.clock);
    }
    for (const Leg& leg : legs) {
      const bool pays_for_call = leg.bytes > 0 && !is_awaited_at_once(ticket);
      const double busy = busy_seconds(leg, work.kind) + (pays_for_call ? links_[leg.reach].background_seconds : 0);
      now.clock += busy;
      now.exposed += busy;
    }
  }

  // For the transfer that its player is starting.
  bool is_awaited_at_once(Ticket ticket) const {
    const Player& player = players_[ticket.player];
    if (player.next + 1 == player.recording->events.size()) return false;
    const Recording::Event& after = player.recording->events[player.next + 1];
    return after.kind == Kind::kWait && after.transfer == ticket.transfer && after.compute_before == 0;
  }

  // Across hosts, the members on one host first combine their data, and then share what the host must send.
  std::vector<Leg> legs_of(Ticket ticket) {
    const TransferWork& work = work_of(ticket);
    if (work.kind == TransferKind::kAllToAll || work.kind == TransferKind::kExchange) {
      double bytes[2] = {};
      for (const Message& sent : work.sends) bytes[reach_of(rank_of(ticket), sent.peer)] += real(sent.bytes);
      std::vector<Leg> legs{{kWithinHost, bytes[kWithinHost]}};
      if (bytes[kBetweenHosts] > 0) legs.push_back({kBetweenHosts, bytes[kBetweenHosts]});
      return legs;
    }
    const Group& group = group_of(work);
    const int on_host = (group.members + group.hosts - 1) / group.hosts;
    std::vector<Leg> legs;
    if (on_host > 1)
      legs.push_back({kWithinHost, bytes_sent(work.kind, real(work.bytes), on_host), hops_among(on_host)});
    if (group.hosts > 1) {
      legs.push_back(
          {kBetweenHosts, bytes_sent(work.kind, real(work.bytes), group.hosts) / on_host, hops_among(group.hosts)});
    }
    return legs;
  }

  // Returns when the leg's last byte has arrived.
  double send(Queue* queues, const Leg& leg, TransferKind kind, double now) const {
    const Link& link = links_[leg.reach];
    const double left = queues[leg.reach].send(now, leg.bytes, bandwidth(leg.reach, kind), link.burst_bytes);
    return std::max(left, now + busy_seconds(leg, kind)) + leg.hops * link.latency;
  }

  void start_collective(Ticket ticket, double now) {
    Group& group = group_of(work_of(ticket));
    state_of(ticket).parts_left = 1;
    const auto call = group.calls.try_emplace(group.calls_of[ticket.player]++).first;
    call->second.push_back(ticket);
    if (call->second.size() < group.players) return;
    double end = now;
    for (const Ticket member : call->second) {
      for (const Leg& leg : legs_of(member))
        end = std::max(end, send(players_[member.player].outgoing, leg, work_of(member).kind, now));
    }
    for (const Ticket member : call->second) finish_part(member, now, end);
    group.calls.erase(call);
  }

  void start_exchange(Ticket ticket, double now) {
    const TransferWork& work = work_of(ticket);
    state_of(ticket).parts_left = static_cast<int>(work.sends.size() + work.receives.size());
    for (const Message& message : work.sends) start_message(ticket, message, true, now);
    for (const Message& message : work.receives) start_message(ticket, message, false, now);
  }

  void start_message(Ticket ticket, const Message& message, bool is_sent, double now) {
    const int own = rank_of(ticket);
    const Leg leg{reach_of(own, message.peer), real(message.bytes)};
    Player& player = players_[ticket.player];
    if (message.peer == own || !player_of_.contains(message.peer))
      return finish_part(ticket, now,
                         send(is_sent ? player.outgoing : player.incoming, leg, TransferKind::kExchange, now));
    const bool has_head = leg.reach == kBetweenHosts && machine_.device == Device::kCpu;
    const Leg head{leg.reach, has_head ? std::min(leg.bytes, real(kUnaskedBytes)) : 0};
    const Leg rest{leg.reach, leg.bytes - head.bytes};
    const Offer offer{ticket, is_sent && has_head ? send(player.outgoing, head, TransferKind::kExchange, now) : 0};
    std::deque<Offer>& waiting =
        group_of(work_of(ticket)).unmatched[is_sent ? std::pair(own, message.peer) : std::pair(message.peer, own)];
    if (waiting.empty() || waiting.front().ticket.player == ticket.player) return waiting.push_back(offer);
    const Offer other = waiting.front();
    waiting.pop_front();
    const Offer& sender = is_sent ? offer : other;
    const double end = rest.bytes > 0
                           ? send(players_[sender.ticket.player].outgoing, rest, TransferKind::kExchange, now)
                           : std::max(now, sender.head_arrives);
    finish_part(ticket, now, end);
    finish_part(other.ticket, now, end);
  }

  void finish_part(Ticket ticket, double ready, double end) {
    Player::Transfer& transfer = state_of(ticket);
    transfer = {transfer.parts_left - 1, std::max(transfer.ready, ready), std::max(transfer.end, end)};
    if (std::exchange(players_[ticket.player].is_blocked, false)) due_.emplace(ready, ticket.player);
  }

  // Each rank's dry run has its own copy of a group's ranks.
  Group& group_of(const TransferWork& work) {
    Group*& group = group_at_[work.group];
    if (group != nullptr) return *group;
    group = &groups_[*work.group];
    std::set<int> hosts;
    for (const int rank : *work.group) hosts.insert(host_of(machine_, rank));
    group->members = static_cast<int>(work.group->size());
    group->hosts = static_cast<int>(hosts.size());
    group->players = std::ranges::count_if(*work.group, [&](int rank) { return player_of_.contains(rank); });
    return *group;
  }

  planning::Forecast result() const {
    planning::Forecast forecast;
    for (const Player& player : players_) {
      const Recording& recording = *player.recording;
      if (player.next < recording.events.size())
        fail("forecast: rank ", recording.rank, " would wait for ever, because the ranks' transfers do not match");
      forecast.seconds = std::max(forecast.seconds, player.step_end.clock - player.step_start.clock);
      forecast.ranks.push_back({.rank = recording.rank,
                                .compute_seconds = recording.compute_seconds,
                                .exposed_seconds = player.step_end.exposed - player.step_start.exposed,
                                .peak_bytes = recording.peak_bytes,
                                .communicated = recording.communicated});
    }
    for (planning::RankForecast& rank : forecast.ranks)
      rank.idle_seconds = std::max(0.0, forecast.seconds - rank.compute_seconds - rank.exposed_seconds);
    return forecast;
  }

  static double real(std::int64_t count) { return static_cast<double>(count); }

  const planning::Machine& machine_;
  Link links_[2];
  std::vector<Player> players_;
  std::map<int, int> player_of_;  // by rank
  std::map<std::vector<int>, Group> groups_;
  std::map<const std::vector<int>*, Group*> group_at_;
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>> due_;
};

}  // namespace

planning::Forecast replay(const planning::Machine& machine, std::span<const Recording> recordings) {
  return Replay(machine, recordings).run();
}

}  // namespace meshgrad::internal
