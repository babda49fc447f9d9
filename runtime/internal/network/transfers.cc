#include "meshgrad/runtime/internal/network/transfers.h"

#include <algorithm>

#include "meshgrad/runtime/internal/network/message_sizes.h"

namespace meshgrad::internal {
namespace {

// MPI counts are ints, so a longer tensor takes several messages.
constexpr std::int64_t kLongestMessage = std::int64_t{1} << 30;

}  // namespace

Transfers::Transfers(const MpiGroup& group, std::span<const Transfer> sends, std::span<const Transfer> receives,
                     TagRange tags, bool synchronous)
    : group_(group) {
  for (const Transfer& transfer : receives) post(MPI_Irecv, MPI_Irecv, "MPI_Irecv", transfer, tags);
  for (const Transfer& transfer : sends) {
    // A sender of pieces must not run ahead of its receiver, whose MPI would have to store them all.
    const bool waits =
        synchronous || (!group.map.share_host(group.index, transfer.peer) && transfer.tensor.nbytes() > kPieceBytes);
    post(waits ? MPI_Issend : MPI_Isend, synchronous ? MPI_Issend : MPI_Isend, "MPI_Isend", transfer, tags);
  }
}

template <class Function>
void Transfers::post(Function for_header, Function for_data, const char* name, const Transfer& transfer,
                     TagRange tags) {
  const std::int64_t bytes = transfer.tensor.nbytes();
  headers_.push_back(
      {transfer.peer, static_cast<std::uint64_t>(bytes) << 8 | static_cast<unsigned>(transfer.tensor.dtype())});
  Header& header = headers_.back();
  check_mpi(for_header(&header.value, 1, MPI_UINT64_T, transfer.peer, tags.header, group_.comm, messages_.add(&header)),
            name);
  auto* const data = static_cast<std::byte*>(transfer.tensor.raw_data());
  const int tag = tags.first + static_cast<int>(bytes % tags.count);
  const std::int64_t in_pieces = group_.map.share_host(group_.index, transfer.peer) ? 0 : kUnaskedBytes;
  for (std::int64_t first = 0; first < bytes;) {
    const int length = static_cast<int>(std::min(first < in_pieces ? kPieceBytes : kLongestMessage, bytes - first));
    check_mpi(for_data(data + first, length, MPI_BYTE, transfer.peer, tag, group_.comm, messages_.add(nullptr)), name);
    first += length;
  }
}

bool Transfers::advance() {
  const bool moved = messages_.collect([&](const Header* header, const MPI_Status& /*status*/) {
    if (header == nullptr || header->value == header->expected) return;
    disagrees_ = true;
    note_mismatch(group_.ranks[header->peer]);
  });
  done_ = messages_.empty() && !disagrees_;
  return moved;
}

}  // namespace meshgrad::internal
