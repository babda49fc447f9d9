#include "meshgrad/reshard/internal/propagation.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/reshard/internal/rule_facts.h"
#include "meshgrad/runtime/internal/log.h"

namespace meshgrad::internal {
namespace {

using Facts = Rule::Facts;

Placement placement_for(const Facts::Tensor& tensor, int factor) {
  const auto* found = std::ranges::find(tensor.factors, factor);
  if (found == tensor.factors.end()) return Replicate();
  return Shard(static_cast<int>(found - tensor.factors.begin()));
}

std::optional<Alternative> split(const Facts& facts, int factor) {
  if (factor == Rule::kWhole || std::ranges::count(facts.whole, factor) > 0) return std::nullopt;
  Alternative result{{}, factor};
  for (int i = 0; i < std::ssize(facts.outputs); ++i) {
    if (std::ranges::count(facts.outputs[i].factors, factor) > 1) return std::nullopt;
    Placement placement = placement_for(facts.outputs[i], factor);
    for (const Facts::Reduction& reduction : facts.reductions) {
      if (reduction.output == i && reduction.factor == factor) placement = Partial(reduction.op);
    }
    if (placement.is_replicate() && std::ranges::count(facts.outputs[i].independent_of, factor) == 0)
      return std::nullopt;
    result.outputs.push_back(placement);
  }
  const auto sums = std::ranges::count(result.outputs, Partial());
  for (const Facts::Tensor& input : facts.inputs) {
    if (std::ranges::count(input.factors, factor) > 1) return std::nullopt;
    result.inputs.push_back(placement_for(input, factor));
    if (!input.added_once || sums == 0) continue;
    if (result.inputs.back().is_shard() || sums != std::ssize(result.outputs)) return std::nullopt;
    result.inputs.back() = Partial();
  }
  return result;
}

Alternative pass_partial(const Facts& facts, const std::vector<int>& linear) {
  Alternative result{{Placements(facts.inputs.size()), Placements(facts.outputs.size(), Partial())}};
  for (int i = 0; i < std::ssize(facts.inputs); ++i) {
    if (facts.inputs[i].added_once || std::ranges::count(linear, i) > 0) result.inputs[i] = Partial();
  }
  return result;
}

// Bytes that each rank moves, as a share of the tensor, on an axis of `ranks`.
double move_cost(Placement from, Placement to, double ranks) {
  const double gather = (ranks - 1) / ranks;
  if (from == to || from.is_replicate()) return 0;
  if (from.is_shard()) return to.is_shard() ? gather / ranks : gather;
  return to.is_shard() ? gather : 2 * gather;
}

double bytes_of(const Facts::Tensor& tensor) {
  return static_cast<double>(std::max<std::int64_t>(1, tensor.shape.numel()) * element_size(tensor.dtype));
}

// Picks an op's placements one mesh axis at a time: `cost` prices each alternative for the next axis, and `take`
// records the one that was chosen.
class Chooser {
 public:
  Chooser(const Rule& rule, Specs in, bool keep_partial)
      : facts_(facts_of(rule)),
        in_(in),
        keep_partial_(keep_partial),
        layouts_{std::vector<Placements>(facts_.inputs.size()), std::vector<Placements>(facts_.outputs.size())} {}

  // For the next axis. Infinite if the alternative may not be used.
  double cost(const Alternative& alternative) const {
    if (!is_wanted(alternative) || !splits_alike(alternative.factor) ||
        mixes_reductions(alternative.inputs, layouts_.inputs) ||
        mixes_reductions(alternative.outputs, layouts_.outputs)) {
      return INFINITY;
    }
    // An axis of one rank is priced as one of two, so that it gets the layouts of a larger mesh.
    const double ranks = std::max(2, size_of(axis()));
    double bytes = 0;
    for (int i = 0; i < in_.size(); ++i) {
      bytes += bytes_of(facts_.inputs[i]) * move_cost(given(i), alternative.inputs[i], ranks);
    }
    if (bytes == 0) return 0;
    for (std::size_t i = 0; i < facts_.outputs.size(); ++i) {
      const Placement placement = alternative.outputs[i];
      if (placement.is_partial()) bytes += bytes_of(facts_.outputs[i]) * move_cost(placement, Replicate(), ranks);
    }
    return bytes;
  }

  void take(const Alternative& alternative) {
    for (std::size_t i = 0; i < alternative.inputs.size(); ++i) layouts_.inputs[i].push_back(alternative.inputs[i]);
    for (std::size_t i = 0; i < alternative.outputs.size(); ++i) layouts_.outputs[i].push_back(alternative.outputs[i]);
    factors_.push_back(alternative.factor);
  }

  const Layouts& layouts() const { return layouts_; }

 private:
  int axis() const { return static_cast<int>(factors_.size()); }
  int size_of(int axis) const { return in_[0].mesh().axes()[axis].size; }
  Placement given(int input) const { return in_[input].placements()[axis()]; }

  // An op only follows layouts that its inputs already have. There are three kinds of alternative, and for matmul(a, b)
  // with a split by rows and b replicated they fare like this:
  //
  //   Replicate all inputs   always wanted; here it is priced with the gather of a
  //   Split a factor         wanted if some input is already split so. The rows are. b's columns are not: slicing b
  //                          would cost nothing now, but give a result in a layout that nobody asked for
  //   Pass a pending sum     wanted only under KeepPartial, and if such an input is already Partial; here neither is
  bool is_wanted(const Alternative& alternative) const {
    const auto all_replicate = [](const Placements& p) { return std::ranges::all_of(p, &Placement::is_replicate); };
    const auto takes_as_given = [&](bool (Placement::*is_kind)() const) {
      for (int i = 0; i < in_.size(); ++i) {
        if (given(i) == alternative.inputs[i] && (given(i).*is_kind)()) return true;
      }
      return false;
    };
    // Whole inputs must give whole outputs: splitting only an output would be a new split too.
    const bool replicates = all_replicate(alternative.inputs);
    if (replicates) return all_replicate(alternative.outputs);
    const bool splits = std::ranges::any_of(alternative.inputs, &Placement::is_shard);
    if (splits) return takes_as_given(&Placement::is_shard);
    // What is left passes a pending sum through a linear op, which the caller must have asked for.
    return keep_partial_ && takes_as_given(&Placement::is_partial);
  }

  // Dims of one factor may differ in size, as in a reshape of [12] to [3, 4]. The factor can be split only if each rank
  // gets the same fraction of every such dim. Three ranks get 4 of 12 and 1 of 3, which match. Two ranks get 6 and 6 of
  // 12, but 2 and 1 of 3, which do not.
  bool splits_alike(int factor) const {
    if (factor == Rule::kWhole || std::ranges::count(facts_.exchanged, factor) > 0) return true;
    std::vector<int> cuts;
    for (int earlier = 0; earlier < axis(); ++earlier) {
      if (factors_[earlier] == factor) cuts.push_back(size_of(earlier));
    }
    cuts.push_back(size_of(axis()));
    std::optional<std::int64_t> first_size;
    for (const Facts::Units& units : facts_.units) {
      if (units.factor == factor) first_size = units.count;
    }
    for (const auto* tensors : {&facts_.inputs, &facts_.outputs}) {
      for (const Facts::Tensor& tensor : *tensors) {
        const Placement placement = placement_for(tensor, factor);
        if (!placement.is_shard()) continue;
        if (!first_size) first_size = tensor.shape[placement.dim()];
        if (!cut_alike(*first_size, tensor.shape[placement.dim()], cuts)) return false;
      }
    }
    return true;
  }

  // A tensor cannot be a pending sum along one axis and a pending max along another, since their order would matter.
  static bool mixes_reductions(const Placements& next, const std::vector<Placements>& so_far) {
    for (std::size_t i = 0; i < next.size(); ++i) {
      const auto differs = [&](Placement earlier) { return earlier.is_partial() && earlier != next[i]; };
      if (next[i].is_partial() && std::ranges::any_of(so_far[i], differs)) return true;
    }
    return false;
  }

  const Facts& facts_;
  Specs in_;
  bool keep_partial_;
  Layouts layouts_;
  std::vector<int> factors_;
};

}  // namespace

bool cut_alike(std::int64_t a, std::int64_t b, std::span<const int> cuts) {
  if (a == b || cuts.empty()) return true;
  if (a == 0 || b == 0) return false;
  for (int i = 0; i < cuts[0]; ++i) {
    const std::int64_t of_a = piece_of(a, cuts[0], i).size;
    const std::int64_t of_b = piece_of(b, cuts[0], i).size;
    if (static_cast<__int128>(of_a) * b != static_cast<__int128>(of_b) * a) return false;
    if (!cut_alike(of_a, of_b, cuts.subspan(1))) return false;
  }
  return true;
}

std::vector<Alternative> alternatives_of(const Rule& rule) {
  const Facts& facts = facts_of(rule);
  std::vector<Alternative> result;
  for (const Facts::Tensor& input : facts.inputs) {
    for (const std::int64_t factor : input.factors) {
      if (std::ranges::count(result, factor, &Alternative::factor) > 0) continue;
      if (std::optional<Alternative> found = split(facts, static_cast<int>(factor)))
        result.push_back(*std::move(found));
    }
  }
  for (const std::vector<int>& linear : facts.linear) result.push_back(pass_partial(facts, linear));
  return result;
}

Layouts choose_layouts(std::string_view op, const Rule& rule, std::span<const Alternative> alternatives, Specs in,
                       bool keep_partial) {
  const Alternative replicated{{Placements(in.size()), Placements(facts_of(rule).outputs.size())}};
  Chooser chooser(rule, in, keep_partial);
  for (const MeshAxis& axis : in[0].mesh().axes()) {
    const Alternative* best = &replicated;
    double least = INFINITY;
    for (std::size_t i = 0; i <= alternatives.size(); ++i) {
      const Alternative& candidate = i < alternatives.size() ? alternatives[i] : replicated;
      const double cost = chooser.cost(candidate);
      MESHGRAD_VLOG(4, op, " on ", axis.name, ": candidate ", candidate.inputs, " -> ", candidate.outputs,
                    std::isinf(cost) ? " does not apply" : text(" costs ", cost, " bytes"));
      if (cost < least) {
        best = &candidate;
        least = cost;
      }
    }
    MESHGRAD_VLOG(4, op, " on ", axis.name, ": chose ", best->inputs, " -> ", best->outputs);
    chooser.take(*best);
  }
  return chooser.layouts();
}

}  // namespace meshgrad::internal
