#include <cmath>
#include <thread>

#include "meshgrad/eager/creation.h"
#include "meshgrad/eager/ops/matmul.h"
#include "meshgrad/runtime/internal/communicator.h"
#include "meshgrad/runtime/internal/host.h"
#include "meshgrad/runtime/internal/warn.h"
#include "meshgrad/train/planning/internal/measure.h"
#include "meshgrad/train/planning/internal/rates.h"
#include "meshgrad/train/planning/internal/stopwatch.h"

namespace meshgrad::internal {
namespace {

// Times one kind of link, in as many groups as it takes for every rank to be sending. `members` is the size of the
// largest, so that all ranks work out the same figures.
class LinkTimer {
 public:
  LinkTimer(const std::vector<int>& ranks, int members, bool is_network, const planning::MeasureOptions& options)
      : group_(Communicator::of(ranks)), members_(members), is_network_(is_network), options_(options) {
    if (group_.size() > 1) group_.transport(options.device);
  }

  planning::Link measure() {
    planning::Link link;
    resize(1);
    constexpr int kSmallCalls = 8;
    const double small_calls = typical([&] {
      for (int i = 0; i < kSmallCalls; ++i) call(TransferKind::kAllReduce);
    });
    link.latency = small_calls / kSmallCalls / hops_among(members_);
    link.background_seconds = background_seconds();
    grow();
    for (std::size_t index = 0; index < kCallKinds.size(); ++index) {
      const auto kind = static_cast<TransferKind>(index);
      const double seconds = typical([&] { call(kind); });
      link.*kCallKinds[index].bandwidth =
          sent_in(kind) / std::max(seconds - link.latency * hops_among(members_), seconds / 2);
    }
    const double seconds = typical([&] { call(TransferKind::kAllReduce); });
    if (is_network_) link.burst_bytes = burst(seconds);
    link.overlap = overlap(seconds);
    return link;
  }

 private:
  static constexpr double kLongCall = 20e-3;

  void resize(std::int64_t part) {
    part_ = part;
    in_ = zeros({part * group_.size()}, Mesh::local()).local();
    out_ = in_.clone();
    repeats_ = options_.rounds;
  }

  // To a size at which latency does not matter. A slow link gets fewer timings, which vary less there.
  void grow() {
    const std::int64_t most = (std::int64_t{options_.device == Device::kCpu ? 1 : 64} << 20) / members_;
    for (resize(std::max<std::int64_t>(1, most >> 6)); 2 * part_ <= most; resize(2 * part_)) {
      call(TransferKind::kAllReduce);
      const auto timed = [&] { return slowest_seconds(options_.device, [&] { call(TransferKind::kAllReduce); }); };
      if (std::min(timed(), timed()) < kLongCall) continue;
      repeats_ = std::min(options_.rounds, 3);
      break;
    }
  }

  double sent_in(TransferKind kind) const {
    const auto bytes = static_cast<double>(part_ * members_ * element_size(in_.dtype()));
    return kind == TransferKind::kExchange ? bytes / members_ : bytes_sent(kind, bytes, members_);
  }

  Pending call(TransferKind kind, Mode mode = Mode::kBlocking) {
    const int size = group_.size();
    if (size == 1) return nullptr;
    const std::vector<std::int64_t> counts(size, part_);
    switch (kind) {
      case TransferKind::kAllReduce:
        return group_.all_reduce(in_, in_, ReduceOp::kSum, mode);
      case TransferKind::kAllGather:
        return group_.all_gather(in_.view({part_}), out_, counts, mode);
      case TransferKind::kReduceScatter:
        return group_.reduce_scatter(in_, out_.view({part_}), counts, ReduceOp::kSum, mode);
      case TransferKind::kAllToAll:
        return group_.all_to_all(in_, counts, out_, counts, in_.numel(), mode);
      default:
        const Transfer send{(group_.index() + 1) % size, in_.view({part_})};
        const Transfer receive{(group_.index() + size - 1) % size, out_.view({part_})};
        return group_.exchange({&send, 1}, {&receive, 1}, mode);
    }
  }

  // The first call warms the buffers, and uses up any burst.
  double typical(const std::function<void()>& work) const {
    work();
    std::vector<double> times(repeats_);
    for (double& time : times) time = slowest_seconds(options_.device, work);
    return median_of(times);
  }

  // What an all-reduce gains by following a pause, if that is more than noise.
  double burst(double seconds) {
    std::vector<double> times(repeats_);
    for (double& time : times) {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      time = slowest_seconds(options_.device, [&] { call(TransferKind::kAllReduce); });
    }
    const double gain = 1 - median_of(times) / seconds;
    return gain > 0.05 ? gain * sent_in(TransferKind::kAllReduce) : 0;
  }

  // How much longer a short product takes with the smallest all-reduce beside it.
  double background_seconds() {
    constexpr int kCalls = 16;
    const std::int64_t side = side_for_timing(options_.device, DType::kFloat32) / 2;
    const DistTensor x = ones({side, side}, Mesh::local());
    const auto timed = [&](bool sends) {
      return slowest_seconds(options_.device, [&] {
        for (int i = 0; i < kCalls; ++i) {
          Pending pending = sends ? call(TransferKind::kAllReduce, Mode::kAsync) : nullptr;
          linear(x, x);
          finish(pending);
        }
      });
    };
    std::vector<double> delays(options_.rounds);
    for (double& delay : delays) {
      const double alone = timed(false);
      delay = timed(true) - alone;
    }
    return std::max(0.0, median_of(delays) / kCalls);
  }

  // How much longer some products take with an all-reduce beside them.
  double overlap(double seconds) {
    const std::int64_t side = side_for_timing(options_.device, DType::kFloat32) / 2;
    const DistTensor x = ones({side, side}, Mesh::local());
    const double products = std::min(std::ceil(1.25 * seconds / typical([&] { linear(x, x); })), 1000.0);
    const auto compute = [&] {
      for (int i = 0; i < products; ++i) linear(x, x);
    };
    const auto both = [&] {
      Pending pending = call(TransferKind::kAllReduce, Mode::kAsync);
      compute();
      finish(pending);
    };
    std::vector<double> delays(std::min(options_.rounds, 2 * repeats_ + 1));
    for (double& delay : delays) {
      const double alone = slowest_seconds(options_.device, compute);
      delay = slowest_seconds(options_.device, both) - alone;
    }
    return std::clamp(1 - median_of(delays) / seconds, 0.0, 1.0);
  }

  Communicator& group_;
  int members_;
  bool is_network_;
  const planning::MeasureOptions& options_;
  int repeats_ = 0;
  std::int64_t part_ = 0;  // elements for each member
  DenseTensor in_;
  DenseTensor out_;
};

}  // namespace

void measure_links(const planning::MeasureOptions& options, planning::Machine& machine) {
  const HostPosition own = host_position();
  const std::vector<HostPosition> all = gather_records(std::vector{own});
  machine.ranks_per_host = std::ranges::max_element(all, {}, &HostPosition::ranks)->ranks;
  std::vector<int> on_this_host;
  std::vector<int> one_from_each;
  bool fills_hosts_in_turn = true;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].first_rank == own.first_rank) on_this_host.push_back(rank);
    if (all[rank].index == own.index) one_from_each.push_back(rank);
    fills_hosts_in_turn &= all[rank].index == rank % machine.ranks_per_host;
  }
  if (!fills_hosts_in_turn) {
    warn_once("forecasts assume that each host has the next ", machine.ranks_per_host,
              " ranks, and this job's do not, so they may use the wrong link for some transfers");
  }
  const auto hosts = static_cast<int>(std::ranges::count(all, 0, &HostPosition::index));
  if (machine.ranks_per_host > 1)
    machine.within_host = LinkTimer(on_this_host, machine.ranks_per_host, /*is_network=*/false, options).measure();
  if (hosts > 1) machine.between_hosts = LinkTimer(one_from_each, hosts, /*is_network=*/true, options).measure();
}

}  // namespace meshgrad::internal
