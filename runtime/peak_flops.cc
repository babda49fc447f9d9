#include "meshgrad/runtime/peak_flops.h"

#include <omp.h>

#include <fstream>
#include <string>

#include "meshgrad/runtime/internal/device_backend.h"

namespace meshgrad {
namespace {

struct Gpu {
  std::string_view name;  // a part of it; the first that matches counts
  double float32;         // in TFLOPS, without tensor cores
  double narrow;          // 16-bit inputs with float32 sums, without sparsity
};

constexpr Gpu kGpus[] = {{"H100 PCIe", 51, 756}, {"H100 NVL", 60, 835},  {"H200 NVL", 60, 835},
                         {"H100", 67, 989},      {"H200", 67, 989},      {"NVIDIA A100", 19.5, 312},
                         {"L40S", 91.6, 362},    {"RTX 4090", 82.6, 165}};

std::optional<double> gpu_peak(DType dtype) {
  const std::string name = internal::cuda_backend().device_name();
  if (name.find("MIG") != std::string::npos || name.find("Laptop") != std::string::npos) return std::nullopt;
  for (const Gpu& gpu : kGpus) {
    if (name.find(gpu.name) != std::string::npos) return (internal::is_narrow(dtype) ? gpu.narrow : gpu.float32) * 1e12;
  }
  return std::nullopt;
}

std::optional<double> clock_hertz() {
  if (double kilohertz = 0; std::ifstream("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq") >> kilohertz)
    return kilohertz * 1e3;
  std::ifstream processors("/proc/cpuinfo");  // all that a virtual machine has
  for (std::string word; processors >> word;) {
    if (double megahertz = 0; word == "MHz" && processors >> word >> megahertz) return megahertz * 1e6;
  }
  return std::nullopt;
}

// Two fused multiply-adds on the widest vectors, or whatever the CPU has for bfloat16.
int operations_in_a_cycle([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBFloat16 && __builtin_cpu_supports("amx-bf16")) return 1024;
  if (dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16")) return 128;
  if (__builtin_cpu_supports("avx512f")) return 64;
  if (__builtin_cpu_supports("avx2")) return 32;
#endif
  return 16;
}

}  // namespace

std::optional<double> peak_flops(Device device, DType dtype) {
  if (!is_floating_point(dtype) || dtype == DType::kFloat64) return std::nullopt;
  if (device == Device::kCuda) return gpu_peak(dtype);
  const std::optional<double> hertz = clock_hertz();
  return hertz ? std::optional(*hertz * omp_get_max_threads() * operations_in_a_cycle(dtype)) : std::nullopt;
}

}  // namespace meshgrad
