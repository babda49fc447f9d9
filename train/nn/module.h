#pragma once

#include <functional>
#include <memory>

#include "meshgrad/train/nn/plan.h"

namespace meshgrad::internal {
struct ScopeNode;
class GatheredParameters;
}  // namespace meshgrad::internal

namespace meshgrad::nn {

// A name in a model's tree, and the plan that applies there. A module is given one, and hands `scope / "name"` to each
// of its parts. Parameters are therefore created in their final layout, and no rank ever holds more than its shards.
class Scope {
 public:
  // The root of a new model.
  Scope(const Plan& plan);
  Scope(const Mesh& mesh) : Scope(Plan{mesh}) {}

  Scope operator/(const std::string& name) const;
  Scope operator/(int index) const { return *this / std::to_string(index); }

 private:
  friend class Module;
  explicit Scope(std::shared_ptr<internal::ScopeNode> node) : node_(std::move(node)) {}

  std::shared_ptr<internal::ScopeNode> node_;
};

// Makes a parameter's first values, given its shape and where it goes.
using Init = std::function<DistTensor(const Shape&, const DistAttr&, DType, Device)>;
Init constant_init(double value);
Init normal_init(double deviation);
Init uniform_init(double bound);

class Parameter {
 public:
  Parameter() = default;

  // The leaf that is stored and trained. Undefined for a default Parameter.
  const DistTensor& tensor() const { return tensor_; }
  // Its values for use in an op: in the compute dtype, gathered if parameters are sharded, and on the mesh of the
  // module that holds this handle.
  DistTensor operator()() const;

 private:
  friend class Module;

  DistTensor tensor_;
  std::optional<DType> compute_dtype_;
  std::optional<DistAttr> used_as_;
  internal::Ref<internal::GatheredParameters> gatherer_;
  int index_ = 0;
};

// Puts an activation where the plan wants it: on its module's mesh, and in any placements given for its name.
class Boundary {
 public:
  DistTensor operator()(const DistTensor& x) const;
  // Whether the plan places it. A Partial output is then best kept, so that it can be scattered.
  bool is_placed() const { return !placements_.empty(); }

 private:
  friend class Module;
  explicit Boundary(const Mesh& mesh) : mesh_(mesh) {}

  Mesh mesh_;
  std::vector<std::pair<int, Placement>> placements_;
};

// The base of layers and models. It is a handle: copies share parameters.
class Module {
 public:
  explicit Module(const Scope& scope) : node_(scope.node_) {}

  const Mesh& mesh() const;
  // Those of this module and all inside it, by full name, in order of creation. On the root, it is an error if a rule
  // of the plan has matched nothing.
  NamedTensors named_parameters() const;

  // For this module and all inside it. A new model is training.
  void train(bool training = true) const;
  void eval() const { train(false); }
  bool is_training() const;

  // Moves the parameters, which keep their handles and lose their gradients. Do it before making an optimizer.
  void to(Device device) const;

 protected:
  Parameter parameter(const std::string& name, const Shape& shape, const Init& init) const;
  // Another module's parameter, for use in this one. It is still stored, listed and updated once.
  Parameter tied(const Parameter& other) const;
  Boundary boundary(const std::string& name) const;

 private:
  std::shared_ptr<internal::ScopeNode> node_;
};

// Overwrites a leaf with values of its shape, in any layout, dtype and device. Collective.
void assign(const DistTensor& parameter, const DistTensor& values);

}  // namespace meshgrad::nn
