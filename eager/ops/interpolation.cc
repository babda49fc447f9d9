// The spatial dims are resized one at a time, each by a banded matrix. The gradient is the transposed matrix.
#include "meshgrad/eager/ops/interpolation.h"

#include <algorithm>
#include <cmath>

#include "meshgrad/eager/internal/image_windows.h"
#include "meshgrad/kernels/internal/banded_product.h"
#include "meshgrad/runtime/internal/dry_job.h"

namespace meshgrad {
namespace {

using internal::fail;

// One row of a banded matrix.
struct ResizeBand {
  // The index is the last one so far or the next: taps past an end of the image fall on the same pixel.
  void add(std::int64_t index, double weight) {
    if (weights.empty()) first = index;
    if (index == end()) weights.push_back(0);
    weights.back() += weight;
  }
  std::int64_t end() const { return first + std::ssize(weights); }

  std::int64_t first = 0;
  std::vector<double> weights;
};

// Keys' cubic kernel, with the slope that PyTorch takes.
double cubic_weight(double distance) {
  constexpr double kSlope = -0.75;
  const double d = std::abs(distance);
  return d <= 1 ? ((kSlope + 2) * d - (kSlope + 3)) * d * d + 1 : (((d - 5) * d + 8) * d - 4) * kSlope;
}

struct ResizeKey {
  ResizeBand band_of(std::int64_t output) const {
    ResizeBand band;
    const auto add = [&](double at, double weight) {
      band.add(std::clamp<std::int64_t>(static_cast<std::int64_t>(at), 0, inputs - 1), weight);
    };
    if (mode == Interpolation::kNearest || mode == Interpolation::kNearestExact) {
      // In float32, because PyTorch's choice of a pixel depends on that rounding.
      const float place = static_cast<float>(output) + (mode == Interpolation::kNearestExact ? 0.5F : 0.0F);
      add(std::floor(place * static_cast<float>(step)), 1);
      return band;
    }
    double place = align_corners ? step * output : step * (output + 0.5) - 0.5;
    if (mode == Interpolation::kLinear) place = std::max(place, 0.0);
    const int reach = mode == Interpolation::kLinear ? 1 : 2;
    for (int tap = 1 - reach; tap <= reach; ++tap) {
      const double at = std::floor(place) + tap;
      add(at, mode == Interpolation::kLinear ? 1 - std::abs(place - at) : cubic_weight(place - at));
    }
    return band;
  }

  // A row for each index of the result.
  std::vector<ResizeBand> matrix() const {
    std::vector<ResizeBand> rows(transposed ? inputs : outputs);
    for (std::int64_t output = 0; output < outputs; ++output) {
      const ResizeBand band = band_of(output);
      if (!transposed) rows[output] = band;
      for (std::int64_t i = band.first; transposed && i < band.end(); ++i)
        rows[i].add(output, band.weights[i - band.first]);
    }
    return rows;
  }

  std::int64_t inputs;
  std::int64_t outputs;
  double step;  // between two outputs, in inputs
  int dim;
  Interpolation mode;
  bool align_corners;
  bool transposed = false;
};

// From the first index that these rows read to the last.
kernels::Stretch span_of_bands(std::span<const ResizeBand> rows) {
  kernels::Stretch all;
  for (const ResizeBand& row : rows) {
    if (!row.weights.empty()) all = {all.size() == 0 ? row.first : all.first, row.end()};
  }
  return all;
}

struct ResizeOp {
  static constexpr std::string_view kName = "interpolate";
  static constexpr OpTraits kTraits{.saved_inputs = 0, .saved_outputs = 0, .runs_when_dry = true};
  ResizeKey key;

  static Rule rule(const ResizeKey& key, Specs in) {
    const Shape factors = Rule::factors(0, in[0].ndim());
    const Shape shape = in[0].shape().with(key.dim, key.transposed ? key.inputs : key.outputs);
    Rule rule = Rule(in).input(0, factors).output(in[0].dtype(), shape, factors).linear_in({0});
    internal::allow_halo(rule, key.dim);
    return rule;
  }
  void run(const Launch& launch) const {
    const std::vector<ResizeBand> matrix = key.matrix();
    const auto rows_at = [&](kernels::Stretch some) { return std::span(matrix).subspan(some.first, some.size()); };
    const internal::Patch x =
        internal::with_halo(kName, launch, 0, launch.out_spec(0), internal::dim_bit(key.dim),
                            [&](int /*dim*/, kernels::Stretch some) { return span_of_bands(rows_at(some)); });
    if (launch.out(0).numel() == 0) return;
    const std::span<const ResizeBand> rows = rows_at(internal::stretch_of(launch.out_spec(0).local_box(), key.dim));
    std::int64_t widest = 1;
    for (const ResizeBand& row : rows) widest = std::max<std::int64_t>(widest, std::ssize(row.weights));
    const DenseTensor bands = DenseTensor::empty({std::ssize(rows), 2}, DType::kInt64);
    const DenseTensor weights = DenseTensor::empty({std::ssize(rows), widest}, DType::kFloat64);
    for (std::int64_t i = 0; i < std::ssize(rows) && internal::with_data(); ++i) {
      bands.data<std::int64_t>()[2 * i] = rows[i].first - x.box.offset[key.dim];
      bands.data<std::int64_t>()[2 * i + 1] = std::ssize(rows[i].weights);
      std::ranges::copy(rows[i].weights, weights.data<double>() + i * widest);
    }
    kernels::banded_product(around_dim(x.tensor), bands.to(launch.device()), weights.to(launch.device()),
                            around_dim(launch.out(0)));
  }
  Grads grad(const GradContext& ctx) const {
    ResizeOp adjoint = *this;
    adjoint.key.transposed = !key.transposed;
    return {apply(adjoint, ctx.grad(0))};
  }

  DenseTensor around_dim(const DenseTensor& tensor) const {
    const Shape& shape = tensor.shape();
    return tensor.view({shape.numel(0, key.dim), shape[key.dim], shape.numel(key.dim + 1, shape.ndim())});
  }
};

// The spatial dims of the result.
Shape resized(const Shape& given, const InterpolateOptions& options) {
  const std::vector<double>& factors = options.scale_factor;
  if (options.size.empty() == factors.empty()) fail("interpolate: give either a size or a scale_factor");
  if (factors.empty()) return internal::spatial_sizes(ResizeOp::kName, "the size", options.size, given.ndim(), 1);
  if (factors.size() != 1 && std::ssize(factors) != given.ndim())
    fail("interpolate: there must be one scale_factor, or one for each of the ", given.ndim(), " spatial dims");
  Shape sizes;
  for (int i = 0; i < given.ndim(); ++i) {
    const double factor = factors[i % factors.size()];
    const double size = std::floor(factor * given[i]);
    if (!(size >= 1 && size <= 1 << 30))
      fail("interpolate: a scale_factor of ", factor, " turns a size of ", given[i], " into ", size);
    sizes.push_back(static_cast<std::int64_t>(size));
  }
  return sizes;
}

}  // namespace

DistTensor everyday::interpolate(const DistTensor& x, const InterpolateOptions& options) {
  if (x.ndim() < 3 || !is_floating_point(x.dtype()))
    fail("interpolate: x must be floats with a batch, channels and at least one spatial dim, but it is ", x);
  if (options.align_corners && options.mode != Interpolation::kLinear && options.mode != Interpolation::kCubic)
    fail("interpolate: align_corners is only for the linear and cubic modes");
  const int first = options.channels_last ? 1 : 2;
  const Shape given = x.shape().slice(first, first + x.ndim() - 2);
  if (given.numel() == 0) fail("interpolate: ", x, " has no pixels");
  const Shape sizes = resized(given, options);
  DistTensor y = internal::widened(x);
  for (int i = given.ndim() - 1; i >= 0; --i) {
    const std::vector<double>& factors = options.scale_factor;
    double step = factors.empty() ? static_cast<double>(given[i]) / sizes[i] : 1 / factors[i % factors.size()];
    if (options.align_corners) step = sizes[i] > 1 ? (given[i] - 1.0) / (sizes[i] - 1.0) : 0;
    // As in PyTorch, some modes ignore a factor that leaves the size as it is, or just doubles it.
    if (options.mode == Interpolation::kNearest && sizes[i] == 2 * given[i]) step = 0.5;
    const bool may_skip =
        options.mode == Interpolation::kNearest || options.mode == Interpolation::kLinear || step == 1;
    if (sizes[i] == given[i] && may_skip) continue;
    y = apply(ResizeOp{{given[i], sizes[i], step, first + i, options.mode, options.align_corners}}, y);
  }
  return cast(y, x.dtype());
}

}  // namespace meshgrad
