#include "cuda_on_host/simt.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

// Saves the callee-saved registers on this stack and continues on another. It is x86-64 only; swapcontext is portable,
// but makes a system call for each switch.
extern "C" [[gnu::visibility("hidden")]] void meshgrad_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl meshgrad_switch_stack
  .hidden meshgrad_switch_stack
  .type meshgrad_switch_stack, @function
meshgrad_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace meshgrad::simt {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{128} << 10;
constexpr std::size_t kGuardBytes = 4096;

struct Fiber {
  void* stack_pointer = nullptr;
  const void* bottom = nullptr;
  std::size_t bytes = 0;
  Fiber* next_idle = nullptr;
};

struct Thread {
  uint3 index{};
  Fiber* fiber = nullptr;  // null unless it has started and not yet returned
};

// The launch in progress. A round gives each lane of one warp a turn.
struct Schedule {
  const char* name = "";
  const std::function<void()>* body = nullptr;
  Order order = Order::kForward;
  std::int64_t blocks = 0;
  int threads = 0;
  std::int64_t block_turn = 0;
  int warp_turn = 0;
  int lane_turn = 0;
  int current = 0;
  int at_warp_operation = 0;
  int at_barrier = 0;
  int barrier_line = 0;
  int parity = 0;
};

Schedule schedule;
Thread threads[kMaxThreads];
// Two sets, because a lane may offer its next value before a later lane has read the last one.
std::uint64_t offered[2][kWarp];

Fiber caller;
Fiber fibers[kMaxThreads];
int fibers_made = 0;
Fiber* idle = nullptr;
Fiber* running = &caller;

[[noreturn]] void die(const char* why) {
  std::fprintf(stderr, "simt: %s: %s (block %u)\n", schedule.name, why, blockIdx.x);
  std::abort();
}

#ifdef __SANITIZE_ADDRESS__
Fiber* left = nullptr;

void announce_leaving(void** fake_stack, const Fiber& target) {
  left = running;
  __sanitizer_start_switch_fiber(fake_stack, target.bottom, target.bytes);
}
void announce_arrival(void* fake_stack) { __sanitizer_finish_switch_fiber(fake_stack, &left->bottom, &left->bytes); }
#else
void announce_leaving(void** /*fake_stack*/, const Fiber& /*target*/) {}
void announce_arrival(void* /*fake_stack*/) {}
#endif

// Its frame is hot, and instrumenting it would put it on ASan's fake stack.
[[gnu::no_sanitize_address]] void switch_to(Fiber* target) {
  Fiber* self = running;
  if (target == self) return;
  void* fake_stack = nullptr;
  announce_leaving(&fake_stack, *target);
  running = target;
  meshgrad_switch_stack(&self->stack_pointer, target->stack_pointer);
  announce_arrival(fake_stack);
}

template <class Int>
Int in_order(Int turn, Int count) {
  return schedule.order == Order::kReverse ? count - 1 - turn : turn;
}

void enter_block() {
  const std::int64_t block = in_order(schedule.block_turn, schedule.blocks);
  blockIdx = {static_cast<unsigned>(block % gridDim.x), static_cast<unsigned>(block / gridDim.x % gridDim.y),
              static_cast<unsigned>(block / gridDim.x / gridDim.y)};
}

// Picks the warp of the next round. False when the grid is done.
bool end_round(int warps) {
  Schedule& s = schedule;
  if (s.at_warp_operation > 0) {
    if (s.at_warp_operation != kWarp) die("a warp operation was not reached by all 32 lanes");
    s.at_warp_operation = 0;
    s.parity ^= 1;
    return true;
  }
  if (++s.warp_turn < warps) return true;
  s.warp_turn = 0;
  if (s.at_barrier > 0) {
    if (s.at_barrier != s.threads) die("__syncthreads was not reached by the whole block");
    s.at_barrier = 0;
    return true;
  }
  if (++s.block_turn == s.blocks) return false;
  enter_block();
  return true;
}

// The thread whose turn is next, or null when the grid is done.
Thread* next_thread() {
  Schedule& s = schedule;
  const int warps = (s.threads + kWarp - 1) / kWarp;
  for (;;) {
    const int first = kWarp * in_order(s.warp_turn, warps);
    const int lanes = s.threads - first < kWarp ? s.threads - first : kWarp;
    if (s.lane_turn < lanes) {
      s.current = first + in_order(s.lane_turn++, lanes);
      threadIdx = threads[s.current].index;
      return &threads[s.current];
    }
    s.lane_turn = 0;
    if (!end_round(warps)) return nullptr;
  }
}

// A fiber runs one thread after another, so a kernel whose threads never wait costs no switches.
[[noreturn]] void run_threads() {
  announce_arrival(nullptr);
  for (;;) {
    Thread& thread = threads[schedule.current];
    thread.fiber = running;
    (*schedule.body)();
    thread.fiber = nullptr;
    const Thread* next = next_thread();
    if (next != nullptr && next->fiber == nullptr) continue;
    running->next_idle = idle;
    idle = running;
    switch_to(next != nullptr ? next->fiber : &caller);
  }
}

Fiber* take_fiber() {
  if (Fiber* fiber = idle; fiber != nullptr) {
    idle = fiber->next_idle;
    return fiber;
  }
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0) die("no memory for a fiber's stack");
  // Staggered, so that the stacks' tops do not compete for the same cache sets.
  auto** top = reinterpret_cast<void**>(static_cast<char*>(stack) + kStackBytes - 64 * (fibers_made % 61));
  top[-2] = reinterpret_cast<void*>(&run_threads);
  fibers[fibers_made] = {static_cast<void*>(top - 8), stack, kStackBytes};
  return &fibers[fibers_made++];
}

void pass_turn() {
  const Thread* next = next_thread();
  switch_to(next->fiber != nullptr ? next->fiber : take_fiber());
}

}  // namespace

Order default_order() {
  static const char* const setting = std::getenv("MESHGRAD_SIMT_REVERSE");
  return setting != nullptr && std::string_view(setting) == "1" ? Order::kReverse : Order::kForward;
}

void run(const char* name, dim3 grid, dim3 block, const std::function<void()>& body, Order order) {
  const std::int64_t count = std::int64_t{block.x} * block.y * block.z;
  schedule = {name, &body, order, std::int64_t{grid.x} * grid.y * grid.z, static_cast<int>(count)};
  if (count < 1 || count > kMaxThreads || block.z > 64 || schedule.blocks < 1 || grid.x > INT32_MAX ||
      std::max(grid.y, grid.z) > 65535) {
    die("invalid launch configuration");
  }
  gridDim = grid;
  blockDim = block;
  for (unsigned t = 0; t < count; ++t) threads[t] = {{t % block.x, t / block.x % block.y, t / block.x / block.y}};
  enter_block();
  pass_turn();
}

int lane() { return schedule.current % kWarp; }

void block_barrier(int line) {
  if (schedule.at_barrier++ > 0 && line != schedule.barrier_line) die("threads wait at different __syncthreads");
  schedule.barrier_line = line;
  pass_turn();
}

std::uint64_t exchange(unsigned mask, std::uint64_t bits, int source) {
  if (mask != ~0U) die("only full-warp masks are modelled");
  std::uint64_t* values = offered[schedule.parity];
  values[lane()] = bits;
  ++schedule.at_warp_operation;
  pass_turn();
  return values[source % kWarp];
}

}  // namespace meshgrad::simt
