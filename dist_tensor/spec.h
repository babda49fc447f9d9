#pragma once

#include "meshgrad/dist_tensor/placement.h"
#include "meshgrad/runtime/device.h"
#include "meshgrad/runtime/dtype.h"
#include "meshgrad/runtime/internal/ref.h"
#include "meshgrad/runtime/shape.h"

namespace meshgrad {

// The global indices from `offset`, for `size`.
struct Box {
  Shape offset;
  Shape size;
};

// Everything about a tensor but its values. Equal specs are one object, so they compare by address.
class Spec final : public internal::RefCounted {
 public:
  const Shape& shape() const { return shape_; }
  int ndim() const { return shape_.ndim(); }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const DistAttr& dist_attr() const { return attr_; }
  const Mesh& mesh() const { return attr_.mesh; }
  const Placements& placements() const { return attr_.placements; }
  // What this rank holds. Outside the mesh its size is [0].
  const Box& local_box() const { return box_; }

  // For the library's own use.
  struct Table;
  ~Spec() override;

 private:
  Spec(const Shape& shape, DType dtype, Device device, DistAttr attr);

  Shape shape_;
  DType dtype_;
  Device device_;
  DistAttr attr_;
  Box box_;
};

// Prints "float32[8,64] {dp:S0}", and "on cuda" if it is.
std::ostream& operator<<(std::ostream& out, const Spec& spec);

}  // namespace meshgrad
