#include "replay/verdict.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "meshgrad/autograd/backward.h"
#include "meshgrad/eager/creation.h"
#include "meshgrad/eager/layout.h"
#include "meshgrad/eager/values.h"
#include "replay/placing.h"

namespace meshgrad::replay {
namespace {

std::int64_t digest(const void* data, std::size_t bytes) {
  return static_cast<std::int64_t>(std::hash<std::string_view>()({static_cast<const char*>(data), bytes}));
}

std::int64_t global_index(const Shape& shape, const Box& box, std::int64_t local) {
  std::int64_t index = 0;
  std::int64_t stride = 1;
  for (int dim = shape.ndim() - 1; dim >= 0; --dim) {
    index += (box.offset[dim] + local % box.size[dim]) * stride;
    local /= box.size[dim];
    stride *= shape[dim];
  }
  return index;
}

// Describes the first element of this rank's shard that is too far from the expected one, if there is any.
template <class T>
std::string mismatch(const DistTensor& got, const DenseTensor& shard, const std::vector<T>& expected, T limit) {
  for (std::int64_t i = 0; i < shard.numel(); ++i) {
    const std::int64_t index = global_index(got.shape(), got.spec().local_box(), i);
    const T value = shard.data<T>()[i];
    if (value >= expected[index] - limit && value <= expected[index] + limit) continue;
    std::ostringstream out;
    out.precision(12);
    out << "element " << index << " is " << value << ", not " << expected[index];
    return out.str();
  }
  return {};
}

// Every rank's equally long list, one after another.
template <class T>
std::vector<T> gathered(const std::vector<T>& mine, const Mesh& mesh) {
  const DistTensor own = from_vector(mine, {std::ssize(mine)}, Mesh::local(), {}, Device::kCpu);
  const Mesh line({{"ranks", mesh.size()}});
  return to_vector<T>(from_local(own, line, {Shard(0)}, {std::ssize(mine) * mesh.size()}));
}

}  // namespace

void Verdict::fail(const std::string& fault) {
  if (fault_.empty()) fault_ = runs_.empty() ? fault : fault + " (" + runs_.back() + ')';
}

void Verdict::compare(const char* kind, const DistTensor& got, const Value& expected, DType precision) {
  const DType dtype = dtype_at(expected, precision);
  if (got.shape() != expected.shape || got.dtype() != dtype) {
    std::ostringstream out;
    out << kind << ' ' << expected.name << " is " << got << ", not " << dtype << expected.shape;
    return fail(out.str());
  }
  Placements placements = got.placements();
  std::ranges::replace_if(placements, &Placement::is_partial, Replicate());
  const DistTensor reduced = placements == got.placements() ? detach(got) : reshard(detach(got), placements);
  const DenseTensor shard = to_dense(to_local(reduced), is_floating_point(dtype) ? DType::kFloat64 : DType::kInt64);
  double largest = 0;
  for (const double value : expected.reals) largest = std::max(largest, std::abs(value));
  const double tolerance = dtype == DType::kFloat64 ? 1e-9 : 1e-4;
  const std::string fault = is_floating_point(dtype)
                                ? mismatch(reduced, shard, expected.reals, tolerance * (1 + largest))
                                : mismatch<std::int64_t>(reduced, shard, expected.integers, 0);
  if (!fault.empty()) fail(std::string(kind) + ' ' + expected.name + ": " + fault);
  shards_.push_back({runs_.size() - 1, kind, &expected});
  digests_.push_back(digest(&reduced.spec().local_box(), sizeof(Box)));
  digests_.push_back(digest(shard.raw_data(), shard.nbytes()));
}

std::string Verdict::disagreement() const {
  const std::vector<std::int64_t> all = gathered(digests_, mesh_);
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    std::map<std::int64_t, std::int64_t> by_box;
    for (std::size_t at = 2 * i; at < all.size(); at += digests_.size()) {
      if (by_box.emplace(all[at], all[at + 1]).first->second == all[at + 1]) continue;
      const Shard& shard = shards_[i];
      return std::string("the replicas of ") + shard.kind + ' ' + shard.expected->name + " differ (" +
             runs_[shard.run] + ')';
    }
  }
  return {};
}

std::string Verdict::conclude() const {
  constexpr std::size_t kSlot = 1024;
  std::vector<std::uint8_t> mine(kSlot);
  std::copy_n(fault_.begin(), std::min(fault_.size(), kSlot - 1), mine.begin());
  const std::vector<std::uint8_t> all = gathered(mine, mesh_);
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    const auto* fault = reinterpret_cast<const char*>(&all[rank * kSlot]);
    if (*fault != '\0') return "rank " + std::to_string(rank) + ": " + fault;
  }
  return disagreement();
}

}  // namespace meshgrad::replay
