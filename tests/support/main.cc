// The entry point of every suite. All ranks run the same tests; rank 0 reports, and a failure elsewhere is printed by
// its own rank and fails the job.
#include <gtest/gtest.h>

#include <iostream>

#include "meshgrad/runtime/runtime.h"

namespace {

class FailurePrinter : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::cerr << "rank " << meshgrad::world_rank() << ": " << (result.file_name() ? result.file_name() : "?") << ':'
              << result.line_number() << ": " << result.summary() << '\n';
  }
};

}  // namespace

int main(int argc, char** argv) {
  const meshgrad::Runtime runtime(argc, argv);
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  if (runtime.rank() != 0) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  return RUN_ALL_TESTS();
}
