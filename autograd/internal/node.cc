#include "meshgrad/autograd/internal/node.h"

#include "meshgrad/autograd/internal/leaf.h"
#include "meshgrad/autograd/internal/modes.h"
#include "meshgrad/autograd/internal/saved_tensor.h"
#include "meshgrad/runtime/internal/engine_thread.h"

namespace meshgrad::internal {
namespace {

constinit std::uint64_t last_sequence = 0;
// The nodes that are waiting to be dropped by the outermost running ~Node, or null if none is running.
constinit SmallVector<Ref<Node>, 8>* doomed = nullptr;

}  // namespace

constinit Modes modes;

Modes& checked_modes() {
  check_engine_thread("a scope such as NoGrad");
  return modes;
}

DistTensor now_or_later(InputSums* sums, int input, std::function<DistTensor()> compute) {
  if (sums == nullptr || !sums->can_wait(input)) return compute();
  const auto run = [input, compute = std::move(compute)] {
    TensorList grads(input + 1);
    grads[input] = compute();
    return grads;
  };
  sums->defer({.inputs = {input}, .run = run, .reads_node = true});
  return {};
}

Node::Node() : sequence(++last_sequence) {}

// A node owns the nodes of its inputs, so plain destructors would recurse once for each op, and a long tape would
// overflow the stack. Instead a destructor puts its inputs' nodes on the list `doomed`, and only the outermost one
// drops what is on that list. For the tape c -> b -> a:
//
//   ~c is outermost   makes the list, puts b on it, and starts to drop
//   ~b is nested      puts a on the list, and returns
//   ~a is nested      has no inputs; the list is now empty, and ~c returns
Node::~Node() {
  const auto hand_over = [this] {
    for (Edge& edge : edges) {
      if (edge.node) doomed->push_back(std::move(edge.node));
    }
  };
  if (doomed != nullptr) {
    hand_over();
    return;
  }
  SmallVector<Ref<Node>, 8> own;
  const Scoped<decltype(doomed)> scoped(doomed, &own);
  hand_over();
  while (!own.empty()) {
    const Ref<Node> next = std::move(own.back());
    own.pop_back();
  }
}

void Node::add_input(const DistTensor& input) {
  edges.push_back(edge_of(input));
  if (modes.store != nullptr && input.is_leaf() && input.requires_grad()) modes.store->depends_on(input);
  // A leaf's node is made on first use, which is after this one was.
  if (edges.back().node && edges.back().node->sequence > sequence) sequence = ++last_sequence;
}

void Node::add_output(const DistTensor& output, SpecRef grad_spec) {
  TensorImpl& impl = impl_of(output);
  impl.edge = {Ref<Node>(this), static_cast<int>(grad_specs.size())};
  impl.requires_grad = true;
  impl.is_leaf = false;
  grad_specs.push_back(std::move(grad_spec));
}

void Node::let_partial_through() {
  partial_axes = ~AxisSet{0};
  for (const Edge& edge : edges) {
    if (edge.node) partial_axes &= edge.node->partial_axes & replicated_axes(*edge.node->grad_specs[edge.slot]);
  }
}

Edge edge_of(const DistTensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  if (!impl.requires_grad) return {};
  if (!impl.edge.node) impl.edge.node = Ref<Node>(new Leaf(*impl.spec, impl.serial));
  return impl.edge;
}

DistTensor attached(const DistTensor& tensor, const Edge& edge) {
  DistTensor result = detached(tensor);
  if (edge.node) {
    TensorImpl& impl = impl_of(result);
    impl.edge = edge;
    impl.requires_grad = true;
    impl.is_leaf = false;
  }
  return result;
}

}  // namespace meshgrad::internal
