// The order keeps data small while it travels: slice what can be sliced, reduce, move, and only then widen to Partial.
#include "meshgrad/reshard/internal/planner.h"

#include <algorithm>
#include <ostream>
#include <utility>

namespace meshgrad::internal {
namespace {

// On an axis of one rank all placements hold the same thing, so it is planned as Replicate.
Placements effective_placements(const Spec& spec) {
  Placements placements = spec.placements();
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if (spec.mesh().axes()[axis].size == 1) placements[axis] = Replicate();
  }
  return placements;
}

// Whether no later axis cuts `dim` further.
bool is_innermost(const Placements& placements, int axis, int dim) {
  return std::count(placements.begin() + axis + 1, placements.end(), Shard(dim)) == 0;
}

class Planner {
 public:
  Planner(const Spec& from, const Spec& to)
      : plan_{SpecRef(&from), SpecRef(&to), {}},
        now_(with_placements(from, effective_placements(from))),
        goal_(effective_placements(to)) {}

  ReshardPlan plan() && {
    if (now_->mesh() == plan_.to->mesh()) {
      while (cut(Move::kSlice) || cut(Move::kReduceScatter) || reduce_rest()) {
      }
      move_shards();
    } else {
      cross_meshes();
    }
    make_partial();
    return std::move(plan_);
  }

 private:
  const Placements& now() const { return now_->placements(); }
  int axes() const { return static_cast<int>(now().size()); }

  void add(Move move, AxisSet axes, SpecRef next) {
    plan_.steps.push_back({move, axes, now_, next});
    now_ = std::move(next);
  }

  void change(Move move, int axis, Placement placement) {
    Placements next = now();
    next[axis] = placement;
    add(move, axis_bit(axis), with_placements(*now_, std::move(next)));
  }

  // Whether cutting the present shard along `axis` gives the very piece that the goal's nesting does.
  bool can_cut(int axis) const {
    const Placement shard = goal_[axis];
    if (!shard.is_shard() || !is_innermost(now(), axis, shard.dim())) return false;
    for (int outer = 0; outer < axis; ++outer) {
      if ((now()[outer] == shard) != (goal_[outer] == shard)) return false;
    }
    return true;
  }

  bool cut(Move move) {
    for (int axis = 0; axis < axes(); ++axis) {
      if ((move == Move::kSlice ? now()[axis].is_replicate() : now()[axis].is_partial()) && can_cut(axis)) {
        change(move, axis, goal_[axis]);
        return true;
      }
    }
    return false;
  }

  bool reduce_rest() {
    Placements next = now();
    AxisSet reduced = 0;
    for (int axis = 0; axis < axes(); ++axis) {
      if (!next[axis].is_partial() || next[axis] == goal_[axis]) continue;
      next[axis] = Replicate();
      reduced |= axis_bit(axis);
    }
    if (reduced != 0) add(Move::kAllReduce, reduced, with_placements(*now_, std::move(next)));
    return reduced != 0;
  }

  void move_shards() {
    Placements next = goal_;
    std::vector<int> changed;
    for (int axis = 0; axis < axes(); ++axis) {
      const Placement here = now()[axis];
      if (next[axis].is_partial()) {
        const bool can_stay = !here.is_shard() || is_innermost(goal_, axis, here.dim());
        next[axis] = can_stay ? here : Replicate();
      }
      if (next[axis] != here) changed.push_back(axis);
    }
    if (changed.empty()) return;
    const int axis = changed[0];
    const auto nests = [&](Placement p) { return p.is_shard() && !is_innermost(now(), axis, p.dim()); };
    if (changed.size() > 1 || nests(now()[axis]) || nests(next[axis])) {
      add(Move::kExchange, 0, with_placements(*now_, std::move(next)));
    } else if (now()[axis].is_replicate()) {
      change(Move::kSlice, axis, next[axis]);
    } else {
      change(next[axis].is_shard() ? Move::kAllToAll : Move::kAllGather, axis, next[axis]);
    }
  }

  void cross_meshes() {
    if (const AxisSet partial = partial_axes(*now_); partial != 0)
      add(Move::kAllReduce, partial, without_partial(*now_));
    add(Move::kExchange, 0, without_partial(*with_placements(*plan_.to, goal_)));
  }

  // Inner axes first, so that each padded shard fills a box of the next layout.
  void make_partial() {
    for (int axis = axes() - 1; axis >= 0; --axis) {
      if (now()[axis] != goal_[axis])
        change(now()[axis].is_shard() ? Move::kPad : Move::kKeepOnFirst, axis, goal_[axis]);
    }
  }

  ReshardPlan plan_;
  SpecRef now_;
  Placements goal_;
};

}  // namespace

ReshardPlan plan_reshard(const Spec& from, const Spec& to) {
  if (&from == &to) return {SpecRef(&from), SpecRef(&to), {}};
  return Planner(from, to).plan();
}

std::ostream& operator<<(std::ostream& out, const ReshardPlan& plan) {
  static constexpr const char* kNames[] = {"slice",          "pad",        "keep_on_first", "all_reduce",
                                           "reduce_scatter", "all_gather", "all_to_all",    "exchange"};
  if (plan.steps.empty()) return out << "nothing";
  const char* separator = "";
  for (const ReshardStep& step : plan.steps) {
    out << std::exchange(separator, ", ") << kNames[static_cast<int>(step.move)];
    char opener = '(';
    for (int axis = 0; axis < step.from->mesh().num_axes(); ++axis) {
      if ((step.axes & axis_bit(axis)) != 0) out << std::exchange(opener, ',') << step.from->mesh().axes()[axis].name;
    }
    if (step.axes != 0) out << ')';
  }
  return out;
}

}  // namespace meshgrad::internal
