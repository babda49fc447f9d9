// Include this first in a source file that multiplies pairs of bfloat16. It adds the target that has an instruction for
// that, which Highway chooses on AMD's Zen 4 and later. That target also rounds subnormals to zero, so casts stay
// without it.
#pragma once

#include "meshgrad/kernels/cpu/targets.h"

#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_PPC8 | HWY_EMU128 | HWY_SCALAR))
