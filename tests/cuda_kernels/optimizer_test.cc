#include "meshgrad/kernels/internal/optimizer.h"

#include "cuda_kernels/twins.h"

namespace meshgrad::test {
namespace {

// Sums over float32 slots are float64, but their terms are not.
constexpr Tolerance kUpdate{16, DType::kFloat32};

// Empty slots in every position, and one of several chunks.
constexpr int64_t kSizes[] = {0, 1, 0, 0, 37, 16501, 1030, 8, 0};

// `dtypes` are taken in turn.
std::vector<kernels::UpdateSlot> make_slots(Tensors& t, std::span<const DType> dtypes, int moments) {
  std::vector<kernels::UpdateSlot> slots;
  for (const int64_t size : kSizes) {
    const std::size_t i = slots.size();
    const DType dtype = dtypes[i % dtypes.size()];
    kernels::UpdateSlot& slot = slots.emplace_back();
    const std::vector<double> values = t.draw(size, 0, i == 7 ? 0 : 2);
    slot.parameter = t.result(t.of(values, {size}, dtype));
    slot.grad = t.random({size}, i % 3 == 0 ? wide(dtype) : dtype);
    if (dtype != wide(dtype) && i != 1) slot.master = t.result(t.of(values, {size}, DType::kFloat32));
    if (moments > 0) slot.first = t.result(t.random({size}, wide(dtype)));
    if (moments > 1) slot.second = t.result(t.random({size}, wide(dtype), 0.1, 1));
    slot.steps = t.result(t.of({static_cast<double>(i)}, {}, DType::kFloat64));
    slot.lr = 0.01 * static_cast<double>(i + 1);
    slot.weight_decay = i % 2 == 0 ? 0.1 : 0;
  }
  return slots;
}

// Each dtype alone and all in one list, with a gradient scale that is absent, ordinary, or skips the update.
void expect_update_twins(int moments, const std::function<void(Tensors&, const kernels::Update&)>& run) {
  const std::span<const DType> all(kFloats);
  const std::pair<std::span<const DType>, double> cases[] = {{all.subspan(0, 1), 0.5},
                                                             {all.subspan(1, 1), 0},
                                                             {all.subspan(2, 1), 0},
                                                             {all.subspan(3, 1), 0.5},
                                                             {all, 0.25},
                                                             {all, kInfinity},
                                                             {all, kNan}};
  for (const auto& [dtypes, scale] : cases) {
    expect_twins(text(dtypes.size(), " dtypes from ", dtypes[0], ", scale ", scale),
                 dtypes[0] == DType::kFloat64 ? Tolerance{64} : kUpdate, [&](Tensors& t) {
                   const auto slots = make_slots(t, dtypes, moments);
                   run(t, {slots, moments > 0 ? 0.9 : 0, 0.95, 1e-3,
                           scale == 0 ? DenseTensor() : t.of({scale}, {}, DType::kFloat64)});
                 });
  }
}

TEST(Optimizer, Sgd) {
  for (const int moments : {0, 1})
    expect_update_twins(moments, [](Tensors&, const kernels::Update& update) { kernels::sgd(update); });
}

TEST(Optimizer, AdamW) {
  expect_update_twins(2, [](Tensors&, const kernels::Update& update) { kernels::adamw(update); });
}

TEST(Optimizer, Lamb) {
  expect_update_twins(2, [](Tensors& t, const kernels::Update& update) {
    const DenseTensor norms = t.output({std::ssize(update.slots), 2}, DType::kFloat64);
    kernels::lamb_moments(update, norms);
    kernels::lamb_apply(update, norms);
  });
}

TEST(Optimizer, SumSquaresAndScaleAll) {
  for (std::size_t first = 0; first < std::size(kFloats); ++first) {
    expect_twins(text("from ", kFloats[first]), kUpdate, [&](Tensors& t) {
      std::vector<DenseTensor> tensors;
      for (const int64_t size : kSizes)
        tensors.push_back(t.result(t.random({size}, kFloats[(first + tensors.size()) % 4])));
      kernels::sum_squares(tensors, t.output({std::ssize(tensors)}, DType::kFloat64));
      kernels::scale_all(tensors, t.of({0.3}, {}, DType::kFloat64));
      kernels::sum_squares(std::vector{t.random({9}, DType::kFloat32, 1e37, 1e38)}, t.output({1}, DType::kFloat64));
      kernels::sum_squares({}, t.output({0}, DType::kFloat64));
    });
  }
}

TEST(Optimizer, Accumulate) {
  for (const DType dtype : kFloats) {
    for (const int64_t size : {0, 4613}) {
      expect_twins(text(dtype, ' ', size), kExact, [&](Tensors& t) {
        const DenseTensor x = t.random({size}, dtype);
        for (const DType total : {dtype, wide(dtype)}) kernels::accumulate(x, t.result(t.random({size}, total)));
      });
    }
  }
}

}  // namespace
}  // namespace meshgrad::test
