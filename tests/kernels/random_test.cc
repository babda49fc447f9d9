#include "meshgrad/kernels/internal/random.h"

#include <cmath>
#include <numbers>

#include "kernels/fixture.h"

namespace meshgrad::kernels::test {
namespace {

constexpr RandomKey kKey{0x123456789abcdef0, 0xfedcba9800000007};

// The known answers published with Random123.
TEST(Philox, GivesThePublishedBlocks) {
  using Words = std::array<std::uint32_t, 4>;
  EXPECT_EQ(std::to_array(philox({0, 0}, 0).words), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(std::to_array(philox({~0ULL, ~0ULL}, ~0ULL).words),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(std::to_array(philox({0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88).words),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

std::uint32_t word(std::int64_t element) { return philox(kKey, element / 4).words[element % 4]; }

double normal(std::int64_t element) {
  const double radius = std::sqrt(-2 * std::log(1.0 - unit_interval(word(element / 2 * 2))));
  const double angle = 2 * std::numbers::pi * unit_interval(word(element / 2 * 2 + 1));
  return radius * (element % 2 == 0 ? std::cos(angle) : std::sin(angle));
}

struct Box {
  Shape whole;
  Shape offset;
  Shape shape;

  // `function(global, local)` for each element.
  template <class Function>
  Values map(const Function& function) const {
    Values result(shape.numel());
    for (std::int64_t i = 0; i < shape.numel(); ++i) {
      const Shape index = index_of(i, shape);
      std::int64_t global = 0;
      for (int dim = 0; dim < shape.ndim(); ++dim) global = global * whole[dim] + offset[dim] + index[dim];
      result[i] = function(global, i);
    }
    return result;
  }
};

TEST_P(Kernels, DrawsDependOnTheGlobalIndex) {
  const Box boxes[] = {{{}, {}, {}},
                       {{4, 3}, {4, 0}, {0, 3}},
                       {{5, 7, 45}, {1, 2, 3}, {2, 3, 37}},
                       {{9, 5}, {2, 3}, {6, 1}},
                       {{2, 11}, {6, 0}, {2, 11}},
                       {{1LL << 35}, {(1LL << 34) - 41}, {8301}}};
  for (const Box& box : boxes) {
    const Draw draw{kKey, box.whole, box.offset};
    const Values normals = box.map([](auto i, auto) { return 1 + 2 * normal(i); });
    for (const DType dtype : kFloats) {
      if (box.shape.numel() > 1000 && dtype != DType::kFloat32) continue;
      const DenseTensor out = blank(box.shape, dtype);
      const int bits = dtype == DType::kBFloat16 ? 8 : (dtype == DType::kFloat16 ? 11 : 24);
      random_uniform(draw, out);
      EXPECT_TRUE(equals(out, box.map([&](auto i, auto) { return unit_interval(word(i), bits); })));
      random_normal(draw, 1, 2, out);
      EXPECT_TRUE(near(out, normals, dtype == DType::kFloat64 ? 0x1p35 : 64));
      const DenseTensor x = random(box.shape, dtype);
      const Values kept = values(x);
      dropout(draw, 0.3, x, out);
      EXPECT_TRUE(near(out, box.map([&](auto i, auto j) { return word(i) < 0.3 * 0x1p32 ? 0 : kept[j] / 0.7; }), 4, 0));
    }
    const DenseTensor integers = blank(box.shape, DType::kInt64);
    random_integers(draw, -5, 1000, integers);
    EXPECT_TRUE(equals(integers, box.map([](auto i, auto) {
      return static_cast<double>((std::uint64_t{word(4 * i + 1)} << 32 | word(4 * i)) % 1005) - 5;
    })));
  }
}

TEST_P(Kernels, NormalsHaveTheSameBitsInEveryShard) {
  const DenseTensor whole = blank({1200}, DType::kFloat32);
  random_normal({kKey, {1200}, {0}}, 0.3, 0.7, whole);
  for (std::int64_t first = 0, count = 1; first + count <= 1200; first += count++) {
    const DenseTensor shard = blank({count}, DType::kFloat32);
    random_normal({kKey, {1200}, {first}}, 0.3, 0.7, shard);
    EXPECT_TRUE(equals(shard, values(whole.view({count}, first))));
  }
}

}  // namespace
}  // namespace meshgrad::kernels::test
