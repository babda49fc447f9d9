#include "meshgrad/train/checkpoint/safetensors.h"

#include "meshgrad/runtime/internal/dims.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/runtime.h"
#include "meshgrad/train/checkpoint/internal/agreement.h"
#include "meshgrad/train/checkpoint/internal/files.h"
#include "meshgrad/train/checkpoint/internal/parts.h"
#include "meshgrad/train/checkpoint/internal/safetensors_format.h"
#include "meshgrad/train/checkpoint/mapped_file.h"

namespace meshgrad {
namespace {

using internal::bytes_of;
using internal::fail;

// Keeps the file mapped for a tensor that lies in it.
class Window final : public internal::Storage {
 public:
  explicit Window(DenseTensor bytes)
      : Storage(static_cast<std::byte*>(bytes.raw_data()), Device::kCpu), bytes_(std::move(bytes)) {}

 private:
  DenseTensor bytes_;
};

// One write for each run of the shard that is also a run of the whole tensor, which starts at byte `first`.
void write_shard(internal::OutputFile& file, std::int64_t first, const internal::Part& part) {
  if (!part.writes || part.values.numel() == 0) return;
  const DenseTensor values = part.values.to(Device::kCpu);
  const Box& box = part.shard;
  int cut = box.size.ndim() - 1;
  while (cut > 0 && box.size[cut] == part.shape[cut]) --cut;
  const std::int64_t run = box.size.numel(std::max(cut, 0), box.size.ndim());
  const std::int64_t width = element_size(part.dtype);
  const Shape strides = internal::contiguous_strides(part.shape);
  for (std::int64_t start = 0; start < values.numel(); start += run) {
    std::int64_t place = 0;
    std::int64_t rest = start;
    for (int dim = box.size.ndim() - 1; dim >= 0; --dim) {
      place += (box.offset[dim] + rest % box.size[dim]) * strides[dim];
      rest /= box.size[dim];
    }
    file.write(first + place * width, bytes_of(values).substr(start * width, run * width));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& path) : path_(path) {
  if (path.ends_with(".json")) {
    open_index();
  } else {
    open_file();
  }
}

void SafetensorsFile::open_file() {
  const DenseTensor file = map_file(path_);
  try {
    for (const auto& [name, tensor] : internal::parse_safetensors(bytes_of(file)))
      entries_[name] = {tensor.dtype, tensor.shape, file.view({tensor.end - tensor.first}, tensor.first)};
  } catch (const Error& error) {
    fail(path_, " is not a whole safetensors file: ", error.what());
  }
}

void SafetensorsFile::open_index() {
  const DenseTensor index = map_file(path_);
  std::map<std::string, SafetensorsFile> shards;
  try {
    for (const auto& [name, file] : internal::parse_safetensors_index(bytes_of(index))) {
      if (file.ends_with(".json")) fail("it names another index, ", file);
      const std::string path = std::filesystem::path(path_).replace_filename(file);
      const SafetensorsFile& shard = shards.try_emplace(file, path).first->second;
      if (!shard.contains(name)) fail(path, " has no tensor called ", name);
      entries_[name] = shard.entries_.at(name);
    }
  } catch (const Error& error) {
    fail("cannot use the index ", path_, ": ", error.what());
  }
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  return result;
}

DenseTensor SafetensorsFile::read(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(path_, " has no tensor called ", name);
  const Entry& entry = found->second;
  const std::optional<DType> dtype = internal::dtype_stored_as(entry.dtype);
  if (!dtype) fail(path_, ": the tensor ", name, " is ", entry.dtype, ", which meshgrad does not have");
  DenseTensor bytes = entry.bytes;
  if (reinterpret_cast<std::uintptr_t>(bytes.raw_data()) % element_size(*dtype) != 0) bytes = bytes.clone();
  return {internal::Ref<internal::Storage>(new Window(std::move(bytes))), entry.shape, *dtype};
}

void save_safetensors(const std::string& path, const NamedTensors& tensors) {
  using internal::OutputFile;
  const std::string context = "cannot save " + path;
  const std::string partial = path + internal::kUnfinishedSuffix;
  std::vector<internal::Part> parts;
  internal::StoredTensors layout;
  std::string header;
  internal::on_every_rank(context, [&] {
    parts = internal::parts_of({tensors});
    for (const internal::Part& part : parts)
      layout[part.name] = {std::string(internal::stored_name(part.dtype)), part.shape};
    header = internal::lay_out_safetensors(layout);
  });
  internal::require_same(context, path + header);
  try {
    internal::on_first_rank(context, [&] {
      internal::make_folders(std::filesystem::path(path).parent_path());
      OutputFile file(partial, OutputFile::Mode::kFresh);
      file.write(0, header);
      file.finish();
    });
    internal::on_every_rank(context, [&] {
      OutputFile file(partial, OutputFile::Mode::kExisting);
      for (const internal::Part& part : parts) write_shard(file, layout[part.name].first, part);
      file.finish();
    });
    internal::on_first_rank(context, [&] { internal::rename_durably(partial, path); });
  } catch (const Error&) {
    if (std::error_code ignored; world_rank() == 0) std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace meshgrad
