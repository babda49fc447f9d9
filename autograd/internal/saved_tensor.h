#pragma once

#include <string_view>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad::internal {

// Stands in for the tape's memory: it is shown each saved tensor, and must produce it again when asked.
class SavedTensorStore : public RefCounted {
 public:
  virtual int put(const DistTensor& tensor) = 0;
  virtual DistTensor get(int ticket) = 0;
  virtual void drop(int ticket) = 0;
};

// A tensor kept for backward.
class SavedTensor {
 public:
  SavedTensor() = default;
  explicit SavedTensor(const DistTensor& tensor);

  bool defined() const { return tensor_.defined() || static_cast<bool>(store_); }
  // It is an error, which names `op`, if the tensor has been written to since it was saved.
  DistTensor get(std::string_view op) const;
  void release();

 private:
  DistTensor tensor_;
  std::uint64_t version_ = 0;
  Ref<SavedTensorStore> store_;
  int ticket_ = 0;
};

}  // namespace meshgrad::internal
