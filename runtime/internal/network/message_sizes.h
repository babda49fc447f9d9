// How data is cut into messages between hosts.
#pragma once

#include <cstdint>

namespace meshgrad::internal {

// The longest message of a collective. Over TCP, MPIs send up to 64 KiB without first asking the receiver, which would
// leave the link idle for a round trip.
constexpr std::int64_t kPieceBytes = 60 << 10;

// So much of a tensor that goes straight to another host leaves at once, in such pieces. The receiver's answer to a
// longer message would queue behind what it is itself sending, and then wait for the sender's next call into MPI.
constexpr std::int64_t kUnaskedBytes = 128 * kPieceBytes;

}  // namespace meshgrad::internal
