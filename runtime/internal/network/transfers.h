#pragma once

#include <atomic>
#include <deque>
#include <span>

#include "meshgrad/runtime/internal/network/group.h"
#include "meshgrad/runtime/internal/network/progress.h"
#include "meshgrad/runtime/internal/network/requests.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// A batch of tensors that go straight from one member to another. MPI alone carries them through, so they need no more
// than calls into it.
//
// A message's tag follows from its size, so that it does not land in a tensor of another size. A header goes ahead of
// it, by which the receiver learns of such a mistake.
class Transfers final : public Activity {
 public:
  // Starts them all. With `synchronous`, a send ends only when its receive has begun.
  Transfers(const MpiGroup& group, std::span<const Transfer> sends, std::span<const Transfer> receives, TagRange tags,
            bool synchronous);

  bool advance() override;
  // This alone needs no Progress.
  bool is_done() const override { return done_; }
  bool serves_others() const override { return false; }

 private:
  struct Header {
    int peer;
    std::uint64_t expected;
    std::uint64_t value = expected;
  };

  template <class Function>
  void post(Function for_header, Function for_data, const char* name, const Transfer& transfer, TagRange tags);

  const MpiGroup& group_;
  std::deque<Header> headers_;
  Requests<const Header*> messages_;  // with null for data
  bool disagrees_ = false;
  std::atomic<bool> done_ = false;
};

}  // namespace meshgrad::internal
