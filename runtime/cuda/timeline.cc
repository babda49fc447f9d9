#include "meshgrad/runtime/cuda/timeline.h"

#include <nvtx3/nvToolsExt.h>

#include <utility>

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/cuda/wait.h"

namespace meshgrad::cuda {
namespace {

class Timeline final : public internal::DeviceTimeline {
 public:
  ~Timeline() override {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() noexcept override { nvtxRangePop(); }

  int mark() noexcept override {
    if (marks_ == std::ssize(events_)) note(cudaEventCreateWithFlags(&events_.emplace_back(), cudaEventDefault));
    note(cudaEventRecord(events_[marks_], compute_stream()));
    return marks_++;
  }

  std::vector<double> take_ages() override {
    const int last = mark();
    marks_ = 0;
    check(std::exchange(status_, cudaSuccess), "cudaEventRecord");
    wait_for(compute_stream(), "the work in a trace");
    std::vector<double> ages;
    for (int i = 0; i < last; ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events_[i], events_[last]), "cudaEventElapsedTime");
      ages.push_back(milliseconds * 1e-3);
    }
    return ages;
  }

 private:
  void note(cudaError_t status) {
    if (status_ == cudaSuccess) status_ = status;
  }

  std::vector<cudaEvent_t> events_;
  int marks_ = 0;
  cudaError_t status_ = cudaSuccess;
};

}  // namespace

std::unique_ptr<internal::DeviceTimeline> make_timeline() { return std::make_unique<Timeline>(); }

}  // namespace meshgrad::cuda
