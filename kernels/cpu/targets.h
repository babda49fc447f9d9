// The instruction sets that vector code is compiled for, and the choice between them at run time.
#pragma once

#include <type_traits>

// Each further target would add a third to the compile time for a few percent on some CPU. Targets whose vectors have
// no fixed size are left out because register tiles are arrays of vectors.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_PPC8 | HWY_EMU128 | HWY_SCALAR))

// Every target has the same source, so clang-tidy need read only one.
#ifdef __clang_analyzer__
#define HWY_COMPILE_ONLY_STATIC
#endif

// The best version of a function of HWY_NAMESPACE that this CPU can run.
#define MESHGRAD_BEST(function)             \
  [] {                                      \
    HWY_EXPORT_T(versions, function);       \
    return HWY_DYNAMIC_POINTER_T(versions); \
  }()

// The same for a template on float or double. Float64 is for checking, so only its baseline version is compiled.
// NOLINTBEGIN(bugprone-macro-parentheses): a template's name cannot be put in parentheses
#define MESHGRAD_BEST_FOR(T, function)          \
  [] {                                          \
    if constexpr (std::is_same_v<T, float>) {   \
      return MESHGRAD_BEST(function<T>);        \
    } else {                                    \
      return &HWY_STATIC_DISPATCH(function<T>); \
    }                                           \
  }()
// NOLINTEND(bugprone-macro-parentheses)
