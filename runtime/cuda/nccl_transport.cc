#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/cuda/kernel_services.h"
#include "meshgrad/runtime/cuda/nccl_group.h"
#include "meshgrad/runtime/cuda/transports.h"
#include "meshgrad/runtime/cuda/wait.h"
#include "meshgrad/runtime/internal/small_vector.h"

namespace meshgrad::cuda {
namespace {

using internal::Counts;
using internal::Mode;
using internal::Pending;
using internal::Transfer;
using Tensors = internal::SmallVector<DenseTensor, 4>;
using Transfers = internal::SmallVector<Transfer, 8>;

// For reductions, which never see 16-bit floats. Everything else moves as bytes.
ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::kInt32) return ncclInt32;
  if (dtype == DType::kInt64) return ncclInt64;
  if (dtype == DType::kFloat32) return ncclFloat32;
  return dtype == DType::kFloat64 ? ncclFloat64 : ncclUint8;
}

ncclRedOp_t nccl_op(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kSum && dtype != DType::kBool) return ncclSum;
  return op == ReduceOp::kMin ? ncclMin : ncclMax;
}

// NCCL's max and min drop a NaN, which must survive on any mesh.
bool must_keep_nan(ReduceOp op, DType dtype) { return op != ReduceOp::kSum && is_floating_point(dtype); }

bool is_even(Counts counts) { return std::ranges::count(counts, counts[0]) == std::ssize(counts); }

DenseTensor part_of(const DenseTensor& whole, Counts counts, int member) {
  return whole.view({counts[member]}, std::accumulate(counts.begin(), counts.begin() + member, std::int64_t{0}));
}

// Calls that are on the communication stream. Their tensors are held until the compute stream has been told to wait
// for them, since the allocator reuses memory in that stream's order.
class NcclWork final : public internal::Work {
 public:
  NcclWork(Tensors held, std::function<void()> last_step) : held_(std::move(held)), last_step_(std::move(last_step)) {}

  ~NcclWork() override {
    try {
      join();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // CUDA has failed for good, and says so at its next call.
    }
  }

  void wait() override {
    join();
    if (last_step_) std::exchange(last_step_, nullptr)();
  }

 private:
  void join() {
    if (!std::exchange(joined_, true)) done_.hold_back(compute_stream());
  }

  Tensors held_;
  std::function<void()> last_step_;
  Event done_{communication_stream()};
  bool joined_ = false;
};

class NcclTransport final : public internal::Transport {
 public:
  explicit NcclTransport(internal::Communicator& group) : nccl_(group), size_(group.size()), index_(group.index()) {}

  Pending all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode) override {
    if (in.numel() == 0) return nullptr;
    if (must_keep_nan(op, in.dtype())) {
      const DenseTensor rows = DenseTensor::empty({size_, in.numel()}, in.dtype(), Device::kCuda);
      return gather_evenly(in, rows, mode, [=] { reduce_rows(op, rows, out); });
    }
    if (element_size(in.dtype()) != 2) return reduce_whole(in, out, op, mode, nullptr);
    const DenseTensor wide = DenseTensor::empty(in.shape(), DType::kFloat32, Device::kCuda);
    convert(in, wide);
    return reduce_whole(wide, wide, op, mode, [=] { convert(wide, out); });
  }

  Pending all_gather(const DenseTensor& in, const DenseTensor& out, Counts counts, Mode mode) override {
    if (out.numel() == 0) return nullptr;
    if (is_even(counts)) return gather_evenly(in, out, mode, nullptr);
    return run("an all-gather", mode, {in, out}, nullptr, [&](ncclComm_t comm) {
      for (int root = 0; root < size_; ++root) {
        if (counts[root] == 0) continue;
        const DenseTensor part = part_of(out, counts, root);
        check_nccl(ncclBroadcast((root == index_ ? in : part).raw_data(), part.raw_data(), part.nbytes(), ncclUint8,
                                 root, comm, stream_),
                   "ncclBroadcast");
      }
    });
  }

  Pending reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts counts, ReduceOp op,
                         Mode mode) override {
    if (in.numel() == 0) return nullptr;
    if (must_keep_nan(op, in.dtype()) || element_size(in.dtype()) == 2) {
      // This moves no more bytes than NCCL's own would, and the kernel that ends it adds in float32.
      const DenseTensor rows = DenseTensor::empty({size_, out.numel()}, in.dtype(), Device::kCuda);
      return swap_parts(in, counts, rows, std::vector(size_, out.numel()), mode, [=] { reduce_rows(op, rows, out); });
    }
    const ncclDataType_t type = nccl_type(in.dtype());
    const ncclRedOp_t reduction = nccl_op(op, in.dtype());
    return run("a reduce-scatter", mode, {in, out}, nullptr, [&](ncclComm_t comm) {
      if (is_even(counts)) {
        return check_nccl(ncclReduceScatter(in.raw_data(), out.raw_data(), out.numel(), type, reduction, comm, stream_),
                          "ncclReduceScatter");
      }
      for (int root = 0; root < size_; ++root) {
        if (counts[root] == 0) continue;
        check_nccl(ncclReduce(part_of(in, counts, root).raw_data(), root == index_ ? out.raw_data() : nullptr,
                              counts[root], type, reduction, root, comm, stream_),
                   "ncclReduce");
      }
    });
  }

  Pending all_to_all(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received,
                     std::int64_t /*largest*/, Mode mode) override {
    return swap_parts(in, sent, out, received, mode, nullptr);
  }

  Pending exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) override {
    return transfer(sends, receives, mode, nullptr);
  }

 private:
  // Queues `calls` behind all the work so far. `last_step` queues whatever must follow them on the compute stream.
  template <class Calls>
  Pending run(const char* what, Mode mode, Tensors held, std::function<void()> last_step, const Calls& calls) {
    Event(compute_stream()).hold_back(stream_);
    nccl_.issue(what, calls);
    if (mode == Mode::kAsync) return std::make_unique<NcclWork>(std::move(held), std::move(last_step));
    NcclWork(std::move(held), std::move(last_step)).wait();
    return nullptr;
  }

  Pending reduce_whole(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode,
                       std::function<void()> last_step) {
    return run("an all-reduce", mode, {in, out}, std::move(last_step), [&](ncclComm_t comm) {
      check_nccl(ncclAllReduce(in.raw_data(), out.raw_data(), in.numel(), nccl_type(in.dtype()),
                               nccl_op(op, in.dtype()), comm, stream_),
                 "ncclAllReduce");
    });
  }

  Pending gather_evenly(const DenseTensor& in, const DenseTensor& out, Mode mode, std::function<void()> last_step) {
    return run("an all-gather", mode, {in, out}, std::move(last_step), [&](ncclComm_t comm) {
      check_nccl(ncclAllGather(in.raw_data(), out.raw_data(), in.nbytes(), ncclUint8, comm, stream_), "ncclAllGather");
    });
  }

  // An empty part is skipped on both sides.
  Pending swap_parts(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received, Mode mode,
                     std::function<void()> last_step) {
    Transfers sends;
    Transfers receives;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != index_ && sent[peer] > 0) sends.push_back({peer, part_of(in, sent, peer)});
      if (peer != index_ && received[peer] > 0) receives.push_back({peer, part_of(out, received, peer)});
    }
    part_of(out, received, index_).copy_from(part_of(in, sent, index_));
    return transfer({sends.data(), sends.size()}, {receives.data(), receives.size()}, mode, std::move(last_step));
  }

  Pending transfer(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode,
                   std::function<void()> last_step) {
    Tensors held;
    for (const auto transfers : {sends, receives}) {
      for (const Transfer& transfer : transfers) held.push_back(transfer.tensor);
    }
    return run("a transfer between GPUs", mode, std::move(held), std::move(last_step), [&](ncclComm_t comm) {
      for (const auto& [peer, tensor] : sends) {
        check_nccl(ncclSend(tensor.raw_data(), tensor.nbytes(), ncclUint8, peer, comm, stream_), "ncclSend");
      }
      for (const auto& [peer, tensor] : receives) {
        check_nccl(ncclRecv(tensor.raw_data(), tensor.nbytes(), ncclUint8, peer, comm, stream_), "ncclRecv");
      }
    });
  }

  NcclGroup nccl_;
  int size_;
  int index_;
  cudaStream_t stream_ = communication_stream();
};

}  // namespace

std::unique_ptr<internal::Transport> make_nccl_transport(internal::Communicator& group) {
  return std::make_unique<NcclTransport>(group);
}

}  // namespace meshgrad::cuda
