#include "meshgrad/autograd/internal/saved_tensor.h"

#include "meshgrad/autograd/internal/modes.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {

SavedTensor::SavedTensor(const DistTensor& tensor, const DistTensor& source) {
  // Holding any other source would keep memory that could have been freed.
  if (source.is_leaf() && source.requires_grad()) parameter_ = Ref<Storage>(&storage_of(source.local()));
  version_ = (parameter_ ? *parameter_ : storage_of(tensor.local())).version;
  store_ = modes.store != nullptr ? Ref<SavedTensorStore>(modes.store) : impl_of(tensor).origin;
  if (store_) {
    ticket_ = store_->put(tensor);
  } else {
    tensor_ = tensor;
  }
}

DistTensor SavedTensor::get(std::string_view op) const {
  DistTensor tensor = store_ ? store_->get(ticket_) : tensor_;
  if ((parameter_ ? *parameter_ : storage_of(tensor.local())).version != version_) {
    fail(op, ": ", tensor, ", which it saved for backward, has been changed since. Call backward before the ",
         "optimizer's step, or run the forward pass again");
  }
  return tensor;
}

void SavedTensor::release() {
  if (store_) store_->drop(ticket_);
  *this = {};
}

}  // namespace meshgrad::internal
