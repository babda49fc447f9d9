#include <utility>

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/cuda/staging.h"
#include "meshgrad/runtime/cuda/transports.h"
#include "meshgrad/runtime/cuda/wait.h"

namespace meshgrad::cuda {
namespace {

using internal::Counts;
using internal::Mode;
using internal::Pending;
using internal::Transfer;

// One call: its inputs come to the host, the CPU's transport runs, and `wait` queues the results' way back.
class StagedWork final : public internal::Work {
 public:
  // The copy is there once `fetch` has returned.
  static DenseTensor input(const DenseTensor& on_device) {
    DenseTensor on_host = pinned_tensor(on_device.numel(), on_device.dtype());
    queue_copy(on_host.raw_data(), on_device.raw_data(), on_device.nbytes());
    return on_host;
  }
  static void fetch() { wait_for(compute_stream(), "the GPU's work, before sending its results"); }

  DenseTensor output(const DenseTensor& on_device) {
    return outputs_.emplace_back(pinned_tensor(on_device.numel(), on_device.dtype()), on_device).first;
  }

  void progress() override {
    if (on_host) on_host->progress();
  }

  void wait() override {
    finish(on_host);
    for (const auto& [from, to] : outputs_) queue_copy(to.raw_data(), from.raw_data(), to.nbytes());
    outputs_.clear();
  }

  Pending on_host;

 private:
  std::vector<std::pair<DenseTensor, DenseTensor>> outputs_;
};

Pending conclude(std::unique_ptr<StagedWork> work, Mode mode) {
  if (mode == Mode::kAsync) return work;
  work->wait();
  return nullptr;
}

template <class Start>
Pending staged(const DenseTensor& in, const DenseTensor& out, Mode mode, const Start& start) {
  auto work = std::make_unique<StagedWork>();
  const DenseTensor from = StagedWork::input(in);
  StagedWork::fetch();
  work->on_host = start(from, work->output(out));
  return conclude(std::move(work), mode);
}

class StagedTransport final : public internal::Transport {
 public:
  explicit StagedTransport(Transport& host) : host_(host) {}

  Pending all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode) override {
    return staged(in, out, mode, [&](auto& from, const auto& to) { return host_.all_reduce(from, to, op, mode); });
  }

  Pending all_gather(const DenseTensor& in, const DenseTensor& out, Counts counts, Mode mode) override {
    return staged(in, out, mode, [&](auto& from, const auto& to) { return host_.all_gather(from, to, counts, mode); });
  }

  Pending reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts counts, ReduceOp op,
                         Mode mode) override {
    return staged(in, out, mode,
                  [&](auto& from, const auto& to) { return host_.reduce_scatter(from, to, counts, op, mode); });
  }

  Pending all_to_all(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received, std::int64_t largest,
                     Mode mode) override {
    return staged(in, out, mode, [&](auto& from, const auto& to) {
      return host_.all_to_all(from, sent, to, received, largest, mode);
    });
  }

  Pending exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) override {
    auto work = std::make_unique<StagedWork>();
    std::vector<Transfer> from(sends.begin(), sends.end());
    std::vector<Transfer> to(receives.begin(), receives.end());
    for (Transfer& transfer : from) transfer.tensor = StagedWork::input(transfer.tensor);
    for (Transfer& transfer : to) transfer.tensor = work->output(transfer.tensor);
    if (!from.empty()) StagedWork::fetch();
    work->on_host = host_.exchange(from, to, mode);
    return conclude(std::move(work), mode);
  }

 private:
  Transport& host_;
};

}  // namespace

std::unique_ptr<internal::Transport> make_staged_transport(internal::Communicator& group) {
  return std::make_unique<StagedTransport>(group.transport(Device::kCpu));
}

}  // namespace meshgrad::cuda
