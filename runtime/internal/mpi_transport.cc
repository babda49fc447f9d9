#include "meshgrad/runtime/internal/mpi_transport.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <functional>
#include <numeric>

#include "meshgrad/runtime/internal/mpi_world.h"
#include "meshgrad/runtime/internal/settings.h"
#include "meshgrad/runtime/internal/small_vector.h"
#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::internal {
namespace {

// MPI counts are ints. Longer messages travel in pieces of this many elements.
constexpr std::int64_t kPiece = std::int64_t{1} << 30;

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return MPI_UINT8_T;
    case DType::kInt32:
      return MPI_INT32_T;
    case DType::kInt64:
      return MPI_INT64_T;
    case DType::kFloat32:
      return MPI_FLOAT;
    case DType::kFloat64:
      return MPI_DOUBLE;
    default:
      return MPI_UINT16_T;  // only ever moved: reductions widen first
  }
}

template <class T, bool kMax>
void extreme_or_nan(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  const T* a = static_cast<const T*>(from);
  T* b = static_cast<T*>(into);
  for (int i = 0; i < *count; ++i) {
    if (std::isnan(a[i]) || (kMax ? a[i] > b[i] : a[i] < b[i])) b[i] = a[i];
  }
}

// MPI's own max and min may drop a NaN, depending on which rank holds it.
template <class T, bool kMax>
MPI_Op nan_keeping_op() {
  static MPI_Op op = MPI_OP_NULL;
  if (op == MPI_OP_NULL) check_mpi(MPI_Op_create(&extreme_or_nan<T, kMax>, 1, &op), "MPI_Op_create");
  return op;
}

MPI_Op mpi_op(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kSum) return dtype == DType::kBool ? MPI_MAX : MPI_SUM;
  const bool max = op == ReduceOp::kMax;
  if (dtype == DType::kFloat32) return max ? nan_keeping_op<float, true>() : nan_keeping_op<float, false>();
  if (dtype == DType::kFloat64) return max ? nan_keeping_op<double, true>() : nan_keeping_op<double, false>();
  return max ? MPI_MAX : MPI_MIN;
}

DenseTensor widened(const DenseTensor& narrow) {
  if (element_size(narrow.dtype()) != 2) return narrow;
  DenseTensor wide = DenseTensor::empty(narrow.shape(), DType::kFloat32);
  visit_float(narrow.dtype(), [&]<class T>() { std::copy_n(narrow.data<T>(), narrow.numel(), wide.data<float>()); });
  return wide;
}

void* element(const DenseTensor& tensor, std::int64_t index) {
  return static_cast<std::byte*>(tensor.raw_data()) + index * element_size(tensor.dtype());
}

int piece(std::int64_t total, std::int64_t first) { return static_cast<int>(std::min(kPiece, total - first)); }

// Counts and their running starts, as MPI takes them.
struct Layout {
  void assign(Counts given) {
    int start = 0;
    for (const std::int64_t count : given) {
      counts.push_back(static_cast<int>(count));
      starts.push_back(start);
      start += static_cast<int>(count);
    }
  }
  bool even() const { return std::ranges::count(counts, counts[0]) == std::ssize(counts); }

  SmallVector<int, 16> counts;
  SmallVector<int, 16> starts;
};

// All that one call's requests refer to.
struct Call {
  MPI_Request* new_request() {
    requests.push_back(MPI_REQUEST_NULL);
    return &requests.back();
  }

  // Where a reduction into `out` is to land: a float32 stand-in, if `out` is 16-bit.
  const DenseTensor& result_for(const DenseTensor& out, const DenseTensor& reusable) {
    destination = out;
    if (element_size(out.dtype()) != 2) return destination;
    wide_result = reusable.defined() ? reusable : DenseTensor::empty(out.shape(), DType::kFloat32);
    return wide_result;
  }

  void complete() {
    if (!requests.empty()) {
      check_mpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE), "MPI_Waitall");
      requests.clear();
    }
    if (!wide_result.defined()) return;
    visit_float(destination.dtype(), [&]<class T>() {
      std::transform(wide_result.data<float>(), wide_result.data<float>() + wide_result.numel(), destination.data<T>(),
                     [](float value) { return T(value); });
    });
  }

  SmallVector<MPI_Request, 8> requests;
  SmallVector<DenseTensor, 4> held;
  DenseTensor destination;
  DenseTensor wide_result;
  Layout sent;
  Layout received;
};

class MpiWork final : public Work {
 public:
  ~MpiWork() override {
    // MPI may still write to the buffers of abandoned work, so they are never freed.
    if (!call->requests.empty()) std::ignore = call.release();
  }
  void progress() override {
    int done = 0;
    check_mpi(MPI_Testall(static_cast<int>(call->requests.size()), call->requests.data(), &done, MPI_STATUSES_IGNORE),
              "MPI_Testall");
  }
  void wait() override { call->complete(); }

  std::unique_ptr<Call> call = std::make_unique<Call>();
};

// Runs `start` on a Call that is completed now or by the returned work.
template <class Start>
Pending run(Mode mode, const Start& start) {
  if (mode == Mode::kBlocking) {
    Call call;
    start(call);
    call.complete();
    return nullptr;
  }
  auto work = std::make_unique<MpiWork>();
  start(*work->call);
  return work;
}

// Calls the blocking form of a collective, which MPI libraries tune harder, or else starts the other form.
template <class Blocking, class Async, class... Args>
void collective(const char* name, Blocking blocking, Async async, Mode mode, Call& call, Args... args) {
  check_mpi(mode == Mode::kBlocking ? blocking(args...) : async(args..., call.new_request()), name);
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const std::vector<int>& ranks) {
    MPI_Group world = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check_mpi(MPI_Comm_group(mpi_world(), &world), "MPI_Comm_group");
    check_mpi(MPI_Group_incl(world, static_cast<int>(ranks.size()), ranks.data(), &members), "MPI_Group_incl");
    check_mpi(MPI_Comm_create_group(mpi_world(), members, 0, &comm_), "MPI_Comm_create_group");
    check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(comm_, &index_), "MPI_Comm_rank");
    check_mpi(MPI_Group_free(&members), "MPI_Group_free");
    check_mpi(MPI_Group_free(&world), "MPI_Group_free");
  }

  Pending all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode) override {
    return run(mode, [&](Call& call) {
      const DenseTensor source = widened(in);
      const DenseTensor& result = call.result_for(out, source);
      call.held.push_back(source);
      for (std::int64_t first = 0; first < in.numel(); first += kPiece) {
        const void* from = source.raw_data() == result.raw_data() ? MPI_IN_PLACE : element(source, first);
        collective("MPI_Allreduce", MPI_Allreduce, MPI_Iallreduce, mode, call, from, element(result, first),
                   piece(in.numel(), first), mpi_type(source.dtype()), mpi_op(op, source.dtype()), comm_);
      }
    });
  }

  Pending all_gather(const DenseTensor& in, const DenseTensor& out, Counts counts, Mode mode) override {
    return run(mode, [&](Call& call) {
      if (out.numel() == 0) return;
      if (out.numel() > INT_MAX) return swap_parts(call, [&](int) { return in; }, out, counts);
      call.held = {in, out};
      Layout& parts = call.received;
      parts.assign(counts);
      MPI_Datatype type = mpi_type(in.dtype());
      const void* from = in.raw_data() == element(out, parts.starts[index_]) ? MPI_IN_PLACE : in.raw_data();
      if (parts.even()) {
        collective("MPI_Allgather", MPI_Allgather, MPI_Iallgather, mode, call, from, parts.counts[0], type,
                   out.raw_data(), parts.counts[0], type, comm_);
      } else {
        collective("MPI_Allgatherv", MPI_Allgatherv, MPI_Iallgatherv, mode, call, from, parts.counts[index_], type,
                   out.raw_data(), parts.counts.data(), parts.starts.data(), type, comm_);
      }
    });
  }

  Pending reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts counts, ReduceOp op,
                         Mode mode) override {
    return run(mode, [&](Call& call) {
      if (in.numel() == 0) return;
      const DenseTensor source = widened(in);
      const DenseTensor& result = call.result_for(out, {});
      call.held.push_back(source);
      MPI_Datatype type = mpi_type(source.dtype());
      MPI_Op reduction = mpi_op(op, source.dtype());
      if (in.numel() <= INT_MAX) {
        call.sent.assign(counts);
        collective("MPI_Reduce_scatter", MPI_Reduce_scatter, MPI_Ireduce_scatter, mode, call, source.raw_data(),
                   result.raw_data(), call.sent.counts.data(), type, reduction, comm_);
        return;
      }
      for (int root = 0; root < std::ssize(counts); ++root) {
        const DenseTensor part = part_of(source, counts, root);
        for (std::int64_t first = 0; first < part.numel(); first += kPiece) {
          collective("MPI_Reduce", MPI_Reduce, MPI_Ireduce, mode, call, element(part, first),
                     root == index_ ? element(result, first) : nullptr, piece(part.numel(), first), type, reduction,
                     root, comm_);
        }
      }
    });
  }

  Pending all_to_all(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received, std::int64_t largest,
                     Mode mode) override {
    return run(mode, [&](Call& call) {
      if (largest > INT_MAX) return swap_parts(call, [&](int peer) { return part_of(in, sent, peer); }, out, received);
      call.held = {in, out};
      call.sent.assign(sent);
      call.received.assign(received);
      MPI_Datatype type = mpi_type(in.dtype());
      collective("MPI_Alltoallv", MPI_Alltoallv, MPI_Ialltoallv, mode, call, in.raw_data(), call.sent.counts.data(),
                 call.sent.starts.data(), type, out.raw_data(), call.received.counts.data(),
                 call.received.starts.data(), type, comm_);
    });
  }

  Pending exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) override {
    return run(mode, [&](Call& call) {
      for (const Transfer& transfer : receives) post(call, MPI_Irecv, "MPI_Irecv", transfer);
      for (const Transfer& transfer : sends) send(call, transfer);
    });
  }

 private:
  static DenseTensor part_of(const DenseTensor& whole, Counts counts, int member) {
    return whole.view({counts[member]}, std::accumulate(counts.begin(), counts.begin() + member, std::int64_t{0}));
  }

  template <class Function>
  void post(Call& call, Function function, const char* name, const Transfer& transfer) {
    const DenseTensor& tensor = transfer.tensor;
    call.held.push_back(tensor);
    for (std::int64_t first = 0; first < tensor.numel(); first += kPiece) {
      check_mpi(function(element(tensor, first), piece(tensor.numel(), first), mpi_type(tensor.dtype()), transfer.peer,
                         0, comm_, call.new_request()),
                name);
    }
  }

  void send(Call& call, const Transfer& transfer) {
    post(call, synchronous_sends_ ? MPI_Issend : MPI_Isend, "MPI_Isend", transfer);
  }

  // An all-to-all as point-to-point messages, for buffers that an int cannot index.
  void swap_parts(Call& call, const std::function<DenseTensor(int)>& part_for, const DenseTensor& out, Counts counts) {
    for (int peer = 0; peer < std::ssize(counts); ++peer) {
      if (peer == index_) continue;
      post(call, MPI_Irecv, "MPI_Irecv", {peer, part_of(out, counts, peer)});
      send(call, {peer, part_for(peer)});
    }
    part_of(out, counts, index_).copy_from(part_for(index_));
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int index_ = 0;
  // MPI buffers small messages, which hides orders that would deadlock with large ones, or on NCCL.
  bool synchronous_sends_ = switch_setting("MESHGRAD_SYNC_SENDS");
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const std::vector<int>& ranks) {
  return std::make_unique<MpiTransport>(ranks);
}

}  // namespace meshgrad::internal
