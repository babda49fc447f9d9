#include "meshgrad/kernels/cpu/onednn_matmul.h"

#include <absl/container/flat_hash_map.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>
#include <memory>

#include "meshgrad/kernels/cpu/workspace.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::kernels::cpu {
namespace {

void check(dnnl_status_t status) {
  if (status != dnnl_success) internal::fail("matmul: oneDNN failed with status ", static_cast<int>(status));
}

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

// Takes ownership of what `create(&handle, args...)` makes.
template <class T, class Create, class... Args>
Owned<T> make(dnnl_status_t (*destroy)(T*), Create create, Args... args) {
  T* handle = nullptr;
  check(create(&handle, args...));
  return {handle, destroy};
}

Owned<dnnl_memory_desc> describe(DType dtype, std::int64_t batch, std::int64_t rows, std::int64_t columns,
                                 bool transposed) {
  const dnnl_dims_t dims = {batch, rows, columns};
  return make(dnnl_memory_desc_destroy, dnnl_memory_desc_create_with_tag, 3, dims,
              dtype == DType::kFloat32 ? dnnl_f32 : dnnl_bf16, transposed ? dnnl_acb : dnnl_abc);
}

// A primitive with the memory objects of its arguments, which each call points at its own tensors.
class Plan {
 public:
  Plan(dnnl_engine_t engine, const Product& p, DType dtype, DType out_dtype, bool has_bias) {
    const auto a = describe(dtype, p.batch, p.m, p.k, p.transpose_a);
    const auto b = describe(dtype, p.batch, p.k, p.n, p.transpose_b);
    const auto bias = describe(dtype, 1, 1, p.n, false);
    const auto out = describe(out_dtype, p.batch, p.m, p.n, false);
    const auto attributes = make(dnnl_primitive_attr_destroy, dnnl_primitive_attr_create);
    check(dnnl_primitive_attr_set_scratchpad_mode(attributes.get(), dnnl_scratchpad_mode_user));
    check(dnnl_primitive_attr_set_deterministic(attributes.get(), 1));
    if (p.adds) {
      const auto afterwards = make(dnnl_post_ops_destroy, dnnl_post_ops_create);
      check(dnnl_post_ops_append_sum(afterwards.get(), 1, 0, dnnl_data_type_undef));
      check(dnnl_primitive_attr_set_post_ops(attributes.get(), afterwards.get()));
    }
    const auto description = make(dnnl_primitive_desc_destroy, dnnl_matmul_primitive_desc_create, engine, a.get(),
                                  b.get(), has_bias ? bias.get() : nullptr, out.get(), attributes.get());
    primitive_ = make(dnnl_primitive_destroy, dnnl_primitive_create, description.get());
    const auto* scratch = dnnl_primitive_desc_query_md(description.get(), dnnl_query_scratchpad_md, 0);
    scratch_bytes_ = static_cast<std::int64_t>(dnnl_memory_desc_get_size(scratch));
    add(engine, DNNL_ARG_SRC, a.get());
    add(engine, DNNL_ARG_WEIGHTS, b.get());
    add(engine, DNNL_ARG_DST, out.get());
    add(engine, DNNL_ARG_SCRATCHPAD, scratch);
    if (has_bias) add(engine, DNNL_ARG_BIAS, bias.get());
  }

  void run(dnnl_stream_t stream, In a, In b, In bias, Out out) const {
    void* const data[] = {a.raw_data(), b.raw_data(), out.raw_data(), workspace(scratch_bytes_), bias.raw_data()};
    for (std::size_t i = 0; i < arguments_.size(); ++i)
      check(dnnl_memory_set_data_handle(arguments_[i].memory, data[i]));
    check(dnnl_primitive_execute(primitive_.get(), stream, static_cast<int>(arguments_.size()), arguments_.data()));
    check(dnnl_stream_wait(stream));
  }

 private:
  void add(dnnl_engine_t engine, int role, const_dnnl_memory_desc_t layout) {
    memories_.push_back(make(dnnl_memory_destroy, dnnl_memory_create, layout, engine, nullptr));
    arguments_.push_back({role, memories_.back().get()});
  }

  Owned<dnnl_primitive> primitive_{nullptr, dnnl_primitive_destroy};
  std::vector<Owned<dnnl_memory>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
  std::int64_t scratch_bytes_ = 0;
};

class Plans {
 public:
  void run(const Product& p, In a, In b, In bias, Out out) {
    // A primitive divides its work among the threads that there were when it was made.
    const Key key = {p.batch,
                     p.m,
                     p.k,
                     p.n,
                     p.transpose_a,
                     p.transpose_b,
                     p.adds,
                     bias.defined(),
                     static_cast<int>(a.dtype()),
                     static_cast<int>(out.dtype()),
                     omp_get_max_threads()};
    auto found = plans_.find(key);
    if (found == plans_.end()) {
      if (plans_.size() == kCapacity) plans_.clear();
      found = plans_.emplace(key, Plan(engine_.get(), p, a.dtype(), out.dtype(), bias.defined())).first;
    }
    found->second.run(stream_.get(), a, b, bias, out);
  }

 private:
  using Key = std::array<std::int64_t, 11>;
  static constexpr std::size_t kCapacity = 256;

  Owned<dnnl_engine> engine_ = make(dnnl_engine_destroy, dnnl_engine_create, dnnl_cpu, 0);
  Owned<dnnl_stream> stream_ = make(dnnl_stream_destroy, dnnl_stream_create, engine_.get(), dnnl_stream_in_order);
  absl::flat_hash_map<Key, Plan> plans_;
};

// The value of an instruction set includes the bits of those that it extends.
bool has(dnnl_cpu_isa_t wanted) {
  static const dnnl_cpu_isa_t available = dnnl_get_effective_cpu_isa();
  return (available & wanted) == wanted;
}

// Plain sgemm has no batch and no bias. It beats the primitive on the two products of a layer's backward pass.
bool suits_sgemm(const Product& p, In a, In bias) {
  return a.dtype() == DType::kFloat32 && p.batch == 1 && !bias.defined() && !p.transpose_b;
}

}  // namespace

bool onednn_is_native(DType dtype) {
  return dtype == DType::kFloat32 || (dtype == DType::kBFloat16 && has(dnnl_cpu_isa_avx512_core_bf16));
}

bool onednn_has_amx() { return has(dnnl_cpu_isa_avx512_core_amx); }

bool onednn_lacks_avx512() { return has(dnnl_cpu_isa_avx2) && !has(dnnl_cpu_isa_avx512_core); }

void onednn_matmul(const Product& p, In a, In b, In bias, Out out) {
  if (suits_sgemm(p, a, bias)) {
    return check(dnnl_sgemm(p.transpose_a ? 'T' : 'N', 'N', p.m, p.n, p.k, 1, a.data<float>(),
                            p.transpose_a ? p.m : p.k, b.data<float>(), p.n, p.adds ? 1 : 0, out.data<float>(), p.n));
  }
  // Never destroyed, because oneDNN's own statics may go first.
  static Plans& plans = *new Plans;
  plans.run(p, a, b, bias, out);
}

}  // namespace meshgrad::kernels::cpu
