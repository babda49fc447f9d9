#include "meshgrad/runtime/internal/dry_transport.h"

#include "meshgrad/runtime/internal/held_tensors.h"

namespace meshgrad::internal {
namespace {

class DryTransport final : public Transport {
 public:
  Pending all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp /*op*/, Mode mode) override {
    return hold_until_wait(mode, in, out);
  }
  Pending all_gather(const DenseTensor& in, const DenseTensor& out, Counts /*counts*/, Mode mode) override {
    return hold_until_wait(mode, in, out);
  }
  Pending reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts /*counts*/, ReduceOp /*op*/,
                         Mode mode) override {
    return hold_until_wait(mode, in, out);
  }
  Pending all_to_all(const DenseTensor& in, Counts /*sent*/, const DenseTensor& out, Counts /*received*/,
                     std::int64_t /*largest*/, Mode mode) override {
    return hold_until_wait(mode, in, out);
  }
  Pending exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) override {
    std::vector<DenseTensor> tensors;
    for (const auto transfers : {sends, receives}) {
      for (const Transfer& transfer : transfers) tensors.push_back(transfer.tensor);
    }
    return mode == Mode::kAsync ? std::make_unique<HeldTensors>(std::move(tensors)) : nullptr;
  }
};

}  // namespace

Transport& dry_transport() {
  static DryTransport transport;
  return transport;
}

}  // namespace meshgrad::internal
