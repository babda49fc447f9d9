#include "meshgrad/autograd/internal/engine.h"

#include <algorithm>
#include <forward_list>
#include <ranges>

#include "meshgrad/autograd/internal/buckets.h"
#include "meshgrad/autograd/internal/builtin_nodes.h"
#include "meshgrad/autograd/internal/modes.h"
#include "meshgrad/autograd/internal/running_node.h"
#include "meshgrad/runtime/internal/in_flight.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/runtime/internal/trace_span.h"

namespace meshgrad::internal {
namespace {

std::string describe(std::span<const DistTensor> tensors) {
  std::string result;
  for (const DistTensor& tensor : tensors)
    result += text(result.empty() ? "" : ", ", tensor.defined() ? text(tensor) : "none");
  return result;
}

// The gradient of a 16-bit tensor may be float32. It is rounded only when it is consumed, after any reduction, so one
// rank's share of a sum cannot overflow where the total does not.
void check_gradient(const DistTensor& grad, const Spec& spec, std::string_view source) {
  const Spec& got = grad.spec();
  if (&got == &spec) return;
  const bool dtype_fits = got.dtype() == spec.dtype() || got.dtype() == accumulation_dtype(spec.dtype());
  if (got.shape() != spec.shape() || !dtype_fits || got.device() != spec.device() || got.mesh() != spec.mesh()) {
    fail(source, " gave the gradient ", got, " for the tensor ", spec, ": they may differ only in placements");
  }
}

// The gradient in the layout of `spec`, but still in its own dtype.
DistTensor laid_out(DistTensor grad, const Spec& spec, Cause cause) {
  const SpecRef wanted = with_dtype(spec, grad.dtype());
  return conform(std::move(grad), *wanted, cause);
}

// Whether each rank's shard means the same under both. Along an axis of one rank, all placements do.
bool lie_alike(const Spec& a, const Spec& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype() || a.device() != b.device() || a.mesh() != b.mesh())
    return false;
  for (int axis = 0; axis < a.mesh().num_axes(); ++axis) {
    if (a.mesh().axes()[axis].size > 1 && a.placements()[axis] != b.placements()[axis]) return false;
  }
  return true;
}

class Engine final : public InputSums {
 public:
  explicit Engine(const BackwardPass& pass)
      : pass_(pass), buckets_(!modes.defer_reduction), results_(pass.inputs.size()) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() {
    if (!is_paused_) give_back_nodes();
  }

  void plan() {
    discover();
    select();
  }

  // Leaves for `run_rest` the nodes that lead to none of these tensors.
  void split(std::span<const DistTensor> urgent) {
    is_first_part_ = true;
    for (Visit& visit : visits_) visit.waits = urgent.empty() || !visit.node->meets_other_ranks;
    for (const DistTensor& tensor : urgent) {
      if (Visit* visit = find(edge_of(tensor).node.get())) visit->waits = false;
    }
    for (const Ordered& next : std::views::reverse(order_)) {
      Visit& visit = visits_[next.position];
      for (const Edge& edge : visit.node->edges) visit.waits &= !is_wanted(edge) || visits_[edge.node->visit].waits;
    }
  }

  void run() {
    for (const Visit& visit : visits_) {
      if (visit.node->is_leaf && pass_.inputs.empty()) buckets_.expect(static_cast<Leaf&>(*visit.node));
    }
    for (std::size_t i = 0; i < pass_.outputs.size(); ++i) {
      const Edge edge = edge_of(pass_.outputs[i]);
      if (is_wanted(edge)) deliver(edge, pass_.seeds[i], "the seed");
    }
    for (const Ordered& next : order_) {
      Visit& visit = visits_[next.position];
      if (visit.wanted && !visit.node->is_leaf && !visit.waits) process(visit);
      buckets_.progress();
    }
    buckets_.finish();
    is_paused_ = std::exchange(is_first_part_, false);
    if (is_paused_) give_back_nodes();
  }

  // Deferred work runs at its node's place in the order, so every gradient is still complete before it is used.
  void run_rest() {
    is_paused_ = false;
    for (std::size_t i = 0; i < visits_.size(); ++i)
      visits_[i].outer_position = std::exchange(visits_[i].node->visit, i);
    auto queued = queue_.begin();
    for (const Ordered& next : order_) {
      Visit& visit = visits_[next.position];
      for (; queued != queue_.end() && queued->node == visit.node; ++queued) run_deferred(std::move(*queued));
      if (visit.is_read_later) release(visit);
      if (visit.wanted && !visit.node->is_leaf && visit.waits) process(visit);
      buckets_.progress();
    }
    buckets_.finish();
  }

  TensorList& results() { return results_; }

  bool can_wait(int input) override {
    const Edge& edge = processed_->edges[input];
    return is_first_part_ && is_wanted(edge) && visits_[edge.node->visit].waits;
  }

  void defer(Deferred work) override {
    for (const int input : work.inputs) ++visits_[processed_->edges[input].node->visit].edges_left;
    visits_[processed_->visit].is_read_later |= work.reads_node;
    queue_.push_back({processed_, std::move(work)});
  }

  DType dtype(int input) override {
    const Edge& edge = destination(processed_->edges[input], DType::kFloat32);
    const Node& node = *edge.node;
    const DType own = node.grad_specs[edge.slot]->dtype();
    // Only float16 overflows, so only it is worth a float32 term on its way to a leaf through a view or a reshard.
    const bool is_summed = node.is_leaf || (own == DType::kFloat16 && node.partial_axes != 0);
    return is_summed && !modes.grad ? accumulation_dtype(own) : own;
  }

  // The memory in which a kernel may put its term of an input's gradient, so that the term needs no tensor of its own.
  // Take a weight that two micro-batches use:
  //
  //   The first term                      gets no place: the op allocates it, and it becomes the sum
  //   The same, in a flat bucket          is written to the weight's place in that bucket
  //   The second, laid out like the sum   is added to the sum
  //
  // Any other term gets no place, and `add_term` adds it afterwards.
  Place open(int input, const Spec& term) override {
    const Edge& edge = destination(processed_->edges[input], term.dtype());
    if (modes.grad || !is_wanted(edge)) return {};
    // If one tensor is given twice, as in layer_norm(x, p, p), one kernel must not get its sum for two outputs.
    for (int earlier = 0; earlier < input; ++earlier) {
      const Edge& other = destination(processed_->edges[earlier], term.dtype());
      if (other.node.get() == edge.node.get() && other.slot == edge.slot) return {};
    }
    DistTensor* sum = &grads_[visits_[edge.node->visit].first_grad + edge.slot];
    // Hooks and the caller must see this pass's gradient by itself.
    if (!sum->defined() && edge.node->is_leaf && edge.node->hooks.empty() && pass_.inputs.empty()) {
      if (is_narrow(term.dtype())) return {};
      auto& leaf = static_cast<Leaf&>(*edge.node);
      sum = &leaf.latest_sum();
      // The first term of a flat bucket's pending sum is written straight to its place.
      if (const SpecRef pending =
              keeping_partial(*with_dtype(*leaf.grad_specs[0], term.dtype()), term, leaf.pending_axes());
          !sum->defined() && partial_axes(*pending) != 0 && lie_alike(*pending, term)) {
        leaf.start_sum_in_place(*pending);
        return {.memory = sum->local()};
      }
    }
    if (!sum->defined() || sum->requires_grad() || !lie_alike(sum->spec(), term)) return {};
    // Ranks may differ in who else holds the sum, but must round alike.
    if (!is_sole_owner(*sum)) *sum = make_tensor(spec_of(*sum), sum->local().clone());
    return {.memory = sum->local(), .holds_terms = true};
  }

  // Under tensor parallelism a layer's input gets a pending sum. Reducing it here, and not when the layer below asks
  // for it, hides the transfer behind this layer's weight gradient.
  void offer(int input, DistTensor& term) override {
    const Edge& edge = processed_->edges[input];
    if (modes.grad || !is_wanted(edge)) return;
    DistTensor& sum = grads_[visits_[edge.node->visit].first_grad + edge.slot];
    const DistTensor& latest = term.defined() ? term : sum;
    if (!latest.defined() || (partial_axes(latest.spec()) & data_of(latest.mesh()).long_axes) == 0) return;
    const Edge* consumer = sole_consumer(edge);
    if (consumer == nullptr) return;
    if (term.defined()) add_term(edge, std::exchange(term, {}), processed_->name());
    const Node& node = *consumer->node;
    const SpecRef from = spec_of(sum);
    const SpecRef to =
        with_dtype(*keeping_partial(*node.grad_specs[consumer->slot], *from, node.partial_axes), from->dtype());
    if (partial_axes(*to) == partial_axes(*from)) return;
    DenseTensor shard = std::exchange(sum, {}).local();
    sum = make_tensor(to, start_reshard(*from, *to, std::move(shard), {kGradientOf, node.name()}));
    if (!bucket_settings().overlap) await(unread_shard(sum));
  }

 private:
  using Flags = SmallVector<bool, 8>;
  struct Visit {
    Node* node;
    std::size_t outer_position;  // in the pass that this one runs inside
    std::size_t first_grad;      // in `grads_`
    int edges_left = 0;
    bool wanted = false;  // its outputs' gradients are needed
    bool runs = false;    // and so are some of its inputs'
    bool is_input = false;
    bool waits = false;          // for the second part of a split pass
    bool is_read_later = false;  // by work that it has deferred
  };
  struct Queued {
    const Node* node;
    Deferred work;
  };
  struct Ordered {
    std::uint64_t sequence;
    std::size_t position;
  };

  // Passes share nodes, such as those of parameters, and a node has room for its position in only one.
  void give_back_nodes() const {
    for (const Visit& visit : visits_) visit.node->visit = visit.outer_position;
  }

  Visit* find(const Node* node) {
    return node != nullptr && node->visit < visits_.size() && visits_[node->visit].node == node ? &visits_[node->visit]
                                                                                                : nullptr;
  }
  bool is_wanted(const Edge& edge) {
    const Visit* visit = find(edge.node.get());
    return visit != nullptr && visit->wanted;
  }

  // Where a term of this dtype that is given along `edge` is summed. A float32 one passes by the node that narrows a
  // parameter, unless a hook or the caller wants to see the gradient of the 16-bit copy itself.
  // NOLINTBEGIN(bugprone-return-const-ref-from-parameter): edges belong to nodes, which outlive the pass
  const Edge& destination(const Edge& edge, DType dtype) {
    if (dtype != DType::kFloat32 || modes.grad || !is_wanted(edge)) return edge;
    const Node& node = *edge.node;
    if (!node.narrows_parameter || !node.hooks.empty() || visits_[node.visit].is_input) return edge;
    const Edge& beyond = node.edges[0];
    return is_wanted(beyond) && beyond.node->grad_specs[beyond.slot]->dtype() == dtype ? beyond : edge;
  }
  // NOLINTEND(bugprone-return-const-ref-from-parameter)

  // The op whose backward will read the gradient along `edge`, past any reshards. Null if that is a leaf, whose
  // gradient joins a bucket, or if more terms are still to come.
  const Edge* sole_consumer(const Edge& edge) {
    const Node& node = *edge.node;
    const Visit& visit = visits_[node.visit];
    if (node.is_leaf || node.narrows_parameter || !visit.runs || visit.edges_left != 1) return nullptr;
    if (!node.takes_any_layout) return &edge;
    const bool passes_on = node.edges.size() == 1 && node.hooks.empty() && !visit.is_input && is_wanted(node.edges[0]);
    if (!passes_on) return nullptr;
    const Edge& next = node.edges[0];
    const bool is_alone = !grads_[visits_[next.node->visit].first_grad + next.slot].defined();
    return is_alone && next.node->grad_specs[next.slot]->mesh() == node.grad_specs[0]->mesh() ? sole_consumer(next)
                                                                                              : nullptr;
  }

  void discover() {
    // Nothing older than the oldest input can lead to one.
    std::uint64_t oldest = pass_.inputs.empty() ? 0 : UINT64_MAX;
    for (const DistTensor& input : pass_.inputs) oldest = std::min(oldest, edge_of(input).node->sequence);
    std::size_t slots = 0;
    const auto reach = [&](Node* node) {
      if (node == nullptr || node->sequence < oldest) return;
      if (find(node) == nullptr) {
        order_.push_back({node->sequence, visits_.size()});
        visits_.push_back({node, std::exchange(node->visit, order_.back().position), slots});
        slots += node->grad_specs.size();
      }
      ++visits_[node->visit].edges_left;
    };
    for (const DistTensor& output : pass_.outputs) reach(edge_of(output).node.get());
    for (std::size_t next = 0; next < visits_.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
      for (const Edge& edge : visits_[next].node->edges) reach(edge.node.get());
    }
    if (!std::ranges::is_sorted(order_, std::greater(), &Ordered::sequence))
      std::ranges::sort(order_, std::greater(), &Ordered::sequence);
    grads_.resize(slots);
  }

  void select() {
    for (const DistTensor& input : pass_.inputs) {
      if (Visit* visit = find(edge_of(input).node.get())) visit->is_input = true;
    }
    for (const Ordered& next : std::views::reverse(order_)) {
      Visit& visit = visits_[next.position];
      visit.runs =
          pass_.inputs.empty() || std::ranges::any_of(visit.node->edges, [&](const Edge& e) { return is_wanted(e); });
      visit.wanted = visit.runs || visit.is_input;
      if (visit.runs && visit.node->released) {
        fail("backward: an earlier backward already freed what ", visit.node->name(), " saved. Run the forward pass ",
             "again, or give the earlier call retain_graph");
      }
    }
  }

  void add_term(const Edge& edge, DistTensor grad, std::string_view source) {
    const Edge& to = destination(edge, grad.dtype());
    const Spec& spec = *to.node->grad_specs[to.slot];
    check_gradient(grad, spec, source);
    DistTensor& sum = grads_[visits_[to.node->visit].first_grad + to.slot];
    sum = sum.defined() ? add_gradients(std::move(sum), std::move(grad), spec) : std::move(grad);
  }

  // Called once for each wanted edge, with an undefined gradient if there is none.
  void deliver(const Edge& edge, DistTensor grad, std::string_view source) {
    Visit& visit = visits_[edge.node->visit];
    if (grad.defined()) add_term(edge, std::move(grad), source);
    if (--visit.edges_left == 0 && edge.node->is_leaf) finish_leaf(visit);
  }

  // Shows a finished gradient to hooks and to the caller, who see it in its tensor's layout.
  void observe(const Visit& visit, int slot, DistTensor& grad) {
    const Node& node = *visit.node;
    const Cause cause{kGradientOf, node.name()};
    const Spec& spec = *node.grad_specs[slot];
    for (const Node::SlotHook& hook : std::vector(node.hooks)) {  // a copy, because a hook may remove itself
      if (hook.slot != slot) continue;
      grad = laid_out(std::move(grad), spec, cause);
      const Scoped<bool> reduce(modes.keep_partial, false);
      if (DistTensor replacement = hook.function(converted(grad, spec.dtype())); replacement.defined())
        grad = std::move(replacement);
      check_gradient(grad, spec, "a gradient hook");
    }
    for (std::size_t i = 0; visit.is_input && i < pass_.inputs.size(); ++i) {
      const Edge& edge = impl_of(pass_.inputs[i]).edge;
      if (edge.node.get() != &node || edge.slot != slot) continue;
      if (!pass_.any_layout) grad = laid_out(std::move(grad), spec, cause);
      results_[i] = partial_axes(grad.spec()) == 0 ? converted(grad, spec.dtype()) : grad;
    }
  }

  void finish_leaf(const Visit& visit) {
    DistTensor grad = std::move(grads_[visit.first_grad]);
    auto& leaf = static_cast<Leaf&>(*visit.node);
    if (grad.defined()) observe(visit, 0, grad);
    if (pass_.inputs.empty()) buckets_.add(leaf, std::move(grad));
  }

  // Lays out the node's gradients as it wants them. False if it has none.
  bool prepare(const Visit& visit, std::span<DistTensor> grads) {
    const Node& node = *visit.node;
    bool any = false;
    for (int slot = 0; slot < std::ssize(grads); ++slot) {
      DistTensor& grad = grads[slot];
      if (!grad.defined()) continue;
      any = true;
      if (visit.is_input || !node.hooks.empty()) observe(visit, slot, grad);
      const Spec& spec = *node.grad_specs[slot];
      if (!visit.runs || node.takes_any_layout || &grad.spec() == &spec) continue;
      const SpecRef wanted = keeping_partial(spec, grad.spec(), node.partial_axes);
      grad = laid_out(std::move(grad), *wanted, {kGradientOf, node.name()});
      if (partial_axes(*wanted) == 0) grad = converted(std::move(grad), spec.dtype());
    }
    return any;
  }

  std::span<DistTensor> grads_of(const Visit& visit) {
    return {grads_.data() + visit.first_grad, visit.node->grad_specs.size()};
  }

  void release(const Visit& visit) {
    for (DistTensor& grad : grads_of(visit)) grad = {};
    if (visit.runs && !pass_.retain_graph) visit.node->release();
  }

  void process(const Visit& visit) {
    Node& node = *visit.node;
    const std::span<DistTensor> grads = grads_of(visit);
    Flags for_this_call;
    Flags& wanted = is_first_part_ ? kept_flags_.emplace_front() : for_this_call;
    for (const Edge& edge : node.edges) wanted.push_back(is_wanted(edge));
    const Scoped<std::string_view> running(running_node, node.name());
    processed_ = &node;
    const bool runs = prepare(visit, grads) && visit.runs;
    TensorList results = runs ? node.backward_into(grads, wanted, *this) : TensorList();
    if (runs) MESHGRAD_VLOG(3, "backward ", node.name(), '(', describe(grads), ") -> ", describe(results));
    if (results.size() > node.edges.size()) {
      fail(node.name(), " gave ", results.size(), " gradients for ", node.edges.size(), " inputs");
    }
    if (results.size() < node.edges.size()) results.resize(node.edges.size());
    if (!visit.is_read_later) release(visit);
    for (std::size_t i = 0; i < node.edges.size(); ++i) {
      if (!wanted[i] && results[i].defined()) results[i] = {};
    }
    for (std::size_t i = 0; i < node.edges.size(); ++i) {
      if (wanted[i]) deliver(node.edges[i], std::move(results[i]), node.name());
    }
  }

  void run_deferred(Queued queued) {
    const Node& node = *(processed_ = queued.node);
    const Scoped<std::string_view> running(running_node, node.name());
    TensorList results = std::exchange(queued.work.run, nullptr)();
    MESHGRAD_VLOG(3, "deferred backward ", node.name(), " -> ", describe(results));
    results.resize(node.edges.size());
    for (const int input : queued.work.inputs) deliver(node.edges[input], std::move(results[input]), node.name());
  }

  const BackwardPass& pass_;
  std::vector<Visit> visits_;
  std::vector<Ordered> order_;
  std::vector<DistTensor> grads_;
  GradientBuckets buckets_;
  TensorList results_;
  const Node* processed_ = nullptr;

  bool is_first_part_ = false;
  bool is_paused_ = false;  // between the two parts
  std::vector<Queued> queue_;
  std::forward_list<Flags> kept_flags_;  // deferred work may hold a context that points to its node's
};

// The scopes in which nodes run.
class InBackward {
 public:
  explicit InBackward(bool create_graph)
      : modes_(modes, {.grad = create_graph,
                       .keep_partial = true,
                       .in_backward = true,
                       .defer_reduction = modes.defer_reduction,
                       .gate = modes.gate}) {}

 private:
  Scoped<Modes> modes_;
  TraceSpan span_{SpanKind::kPhase, "backward"};
};

}  // namespace

TensorList run_backward(const BackwardPass& pass) {
  const InBackward scopes(pass.create_graph);
  Engine engine(pass);
  engine.plan();
  engine.run();
  return std::move(engine.results());
}

struct SplitBackward::State {
  explicit State(const BackwardPass& given) : inputs(given.inputs.begin(), given.inputs.end()), pass(given) {
    for (const DistTensor& output : given.outputs) roots.push_back(edge_of(output));
    pass.inputs = inputs;
  }

  std::vector<Edge> roots;  // they keep the nodes alive, and not the outputs' values
  std::vector<DistTensor> inputs;
  BackwardPass pass;
  Engine engine{pass};
};

SplitBackward::SplitBackward(const BackwardPass& pass, std::span<const DistTensor> urgent)
    : state_(std::make_unique<State>(pass)) {
  const InBackward scopes(/*create_graph=*/false);
  state_->engine.plan();
  state_->engine.split(urgent);
  state_->engine.run();
  state_->pass.outputs = state_->pass.seeds = {};
}

SplitBackward::~SplitBackward() = default;

void SplitBackward::finish() {
  const InBackward scopes(/*create_graph=*/false);
  state_->engine.run_rest();
}

DistTensor SplitBackward::take_result(int input) { return std::move(state_->engine.results()[input]); }

}  // namespace meshgrad::internal
