// A collective goes in rounds. In each, every member writes its own slot, meets the others, and reads theirs. There are
// two slots each, so that one meeting a round is enough.
#include "meshgrad/runtime/internal/shared_transport.h"

#include <sched.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>

#include "meshgrad/runtime/internal/combine.h"
#include "meshgrad/runtime/internal/held_tensors.h"
#include "meshgrad/runtime/internal/mpi_world.h"
#include "meshgrad/runtime/internal/shared_region.h"
#include "meshgrad/runtime/internal/small_vector.h"
#include "meshgrad/runtime/internal/watchdog.h"

namespace meshgrad::internal {
namespace {

constexpr std::int64_t kSlotBytes = 128 << 10;
constexpr int kMostMembers = 64;

struct Slot {
  alignas(64) std::atomic<std::uint64_t> round;
  std::uint64_t signature;  // of the call, so that ranks that make different ones do not mix their data
  bool has_more;            // to send after this round
  alignas(64) std::byte data[kSlotBytes];
};

enum class Call : std::uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll };

std::uint64_t signature_of(Call call, ReduceOp op, DType dtype, std::int64_t count) {
  return static_cast<std::uint64_t>(count) << 8 | static_cast<unsigned>(dtype) << 4 | static_cast<unsigned>(op) << 2 |
         static_cast<unsigned>(call);
}

// A run of bytes, from which a round takes a piece.
struct Bytes {
  Bytes piece(std::int64_t first, std::int64_t most) const {
    first = std::min(first, size);
    return {data + first, std::min(most, size - first)};
  }
  void read_from(const std::byte* source) const {
    if (size > 0 && source != data) std::memcpy(data, source, size);
  }
  void write_to(std::byte* target) const { Bytes{target, size}.read_from(data); }
  // The same into a slot. Long runs go past the cache: cores that share none read main memory faster than they
  // read each other's caches, so the worst case improves, at some cost to cores that do share one.
  void post_to(std::byte* slot) const {
    std::int64_t done = 0;
#ifdef __SSE2__
    if (size >= kSlotBytes / 4) {
      for (; done + 16 <= size; done += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(slot + done),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + done)));
      _mm_sfence();
    }
#endif
    piece(done, size).write_to(slot + done);
  }

  std::byte* data;
  std::int64_t size;
};

Bytes bytes_of(const DenseTensor& tensor) { return {static_cast<std::byte*>(tensor.raw_data()), tensor.nbytes()}; }

using Parts = SmallVector<Bytes, 8>;

Parts parts_of(const DenseTensor& tensor, Counts counts) {
  Parts parts;
  std::byte* next = bytes_of(tensor).data;
  for (const std::int64_t count : counts) {
    parts.push_back({next, count * element_size(tensor.dtype())});
    next += parts.back().size;
  }
  return parts;
}

// Other ranks may be on this core's other hardware thread, may need the core itself, or may need this one to call MPI.
void wait_a_moment(unsigned spins) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  if (spins % 64 != 0) return;
  int found = 0;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, mpi_world(), &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
  sched_yield();
}

// An asynchronous call is done at once, since the same core would have to do it later.
class SharedTransport final : public Transport {
 public:
  SharedTransport(std::unique_ptr<Transport> messages, std::byte* region, std::vector<int> ranks, int index)
      : messages_(std::move(messages)),
        slots_(reinterpret_cast<Slot*>(region)),
        ranks_(std::move(ranks)),
        size_(static_cast<int>(ranks_.size())),
        index_(index),
        section_(kSlotBytes / size_ / 64 * 64) {}

  Pending all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode) override {
    signature_ = signature_of(Call::kAllReduce, op, in.dtype(), in.numel());
    // Every member reducing everything takes half the rounds, but with more than two it reads more.
    const bool whole = size_ == 2 || in.nbytes() <= section_;
    const std::int64_t step = whole ? kSlotBytes : section_ * size_;
    for (std::int64_t first = 0; first < in.nbytes(); first += step) {
      const Bytes result = bytes_of(out).piece(first, step);
      const Bytes own = bytes_of(in).piece(first, step);
      own.post_to(outbox());
      meet();
      if (whole) {
        reduce(0, own.data, result, in.dtype(), op);
        continue;
      }
      reduce(index_ * section_, own.piece(index_ * section_, section_).data,
             {outbox(), result.piece(index_ * section_, section_).size}, in.dtype(), op);
      meet();
      for (int member = 0; member < size_; ++member) result.piece(member * section_, section_).read_from(inbox(member));
    }
    return hold_until_wait(mode, in, out);
  }

  Pending all_gather(const DenseTensor& in, const DenseTensor& out, Counts counts, Mode mode) override {
    signature_ = signature_of(Call::kAllGather, ReduceOp::kSum, in.dtype(), out.numel());
    const Parts parts = parts_of(out, counts);
    const std::int64_t longest = std::ranges::max(counts) * element_size(in.dtype());
    for (std::int64_t first = 0; first < longest; first += kSlotBytes) {
      const Bytes own = bytes_of(in).piece(first, kSlotBytes);
      own.post_to(outbox());
      own.write_to(parts[index_].piece(first, kSlotBytes).data);
      meet();
      for_others([&](int member) { parts[member].piece(first, kSlotBytes).read_from(inbox(member)); });
    }
    return hold_until_wait(mode, in, out);
  }

  Pending reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts counts, ReduceOp op,
                         Mode mode) override {
    signature_ = signature_of(Call::kReduceScatter, op, in.dtype(), in.numel());
    const Parts parts = parts_of(in, counts);
    deal_out(parts, [&](std::int64_t first) {
      reduce(index_ * section_, parts[index_].piece(first, section_).data, bytes_of(out).piece(first, section_),
             in.dtype(), op);
    });
    return hold_until_wait(mode, in, out);
  }

  Pending all_to_all(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received, std::int64_t largest,
                     Mode mode) override {
    signature_ = signature_of(Call::kAllToAll, ReduceOp::kSum, in.dtype(), largest);
    const Parts from = parts_of(in, sent);
    const Parts to = parts_of(out, received);
    deal_out(from, [&](std::int64_t first) {
      for_others([&](int member) { to[member].piece(first, section_).read_from(inbox(member) + index_ * section_); });
      from[index_].piece(first, section_).write_to(to[index_].piece(first, section_).data);
    });
    return hold_until_wait(mode, in, out);
  }

  Pending exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) override {
    return messages_->exchange(sends, receives, mode);
  }

 private:
  Slot& slot(int member, std::uint64_t round) const { return slots_[std::size_t{2} * member + round % 2]; }
  std::byte* outbox() const { return slot(index_, round_ + 1).data; }
  const std::byte* inbox(int member) const { return slot(member, round_).data; }

  template <class Body>
  void for_others(const Body& body) const {
    for (int i = 1; i < size_; ++i) body((index_ + i) % size_);
  }

  // Publishes the outbox and waits for all inboxes. Returns whether any member has more to send.
  bool meet(bool has_more = false) {
    Slot& own = slot(index_, ++round_);
    own.signature = signature_;
    own.has_more = has_more;
    own.round.store(round_, std::memory_order_release);
    for_others([&](int member) {
      const Slot& other = slot(member, round_);
      for (unsigned spins = 1; other.round.load(std::memory_order_acquire) != round_; ++spins) wait_a_moment(spins);
      if (other.signature != signature_) end_job_over_mismatch(ranks_[member]);
      has_more |= other.has_more;
    });
    return has_more;
  }

  // Gives each other member its part, through its section of the outbox, and calls `receive(first)` in each round.
  template <class Receive>
  void deal_out(const Parts& parts, const Receive& receive) {
    std::int64_t longest = 0;
    for (const Bytes& part : parts) longest = std::max(longest, part.size);
    bool has_more = true;
    for (std::int64_t first = 0; has_more; first += section_) {
      for_others([&](int member) { parts[member].piece(first, section_).post_to(outbox() + member * section_); });
      has_more = meet(first + section_ < longest);
      receive(first);
    }
  }

  // Reduces what lies at `offset` in the inboxes, with `own` in place of this member's.
  void reduce(std::int64_t offset, const std::byte* own, Bytes result, DType dtype, ReduceOp op) const {
    SmallVector<const std::byte*, 8> arrays;
    for (int member = 0; member < size_; ++member) {
      arrays.push_back(member == index_ ? own : inbox(member) + offset);
    }
    combine(arrays, result.data, result.size / element_size(dtype), dtype, op);
  }

  std::unique_ptr<Transport> messages_;
  Slot* slots_;
  std::vector<int> ranks_;
  int size_;
  int index_;
  std::int64_t section_;
  std::uint64_t round_ = 0;
  std::uint64_t signature_ = 0;
};

}  // namespace

std::unique_ptr<Transport> over_shared_memory(std::unique_ptr<Transport> messages, const std::vector<int>& ranks,
                                              int index) {
  if (ranks.size() > kMostMembers) return messages;
  std::byte* const region = map_shared_region(*messages, index, 2 * std::ssize(ranks) * std::int64_t{sizeof(Slot)});
  if (region == nullptr) return messages;
  return std::make_unique<SharedTransport>(std::move(messages), region, ranks, index);
}

}  // namespace meshgrad::internal
