#include "gpt/corpus.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace gpt {
namespace {

using meshgrad::Error;

constexpr std::int32_t kTokenFileMagic = 20240520;
constexpr std::int64_t kTokenFileHeader = 256 * sizeof(std::int32_t);
constexpr std::int64_t kLargestScan = 1 << 28;
constexpr std::int64_t kIgnored = meshgrad::CrossEntropyOptions().ignore_index;

// The number of tokens.
std::int64_t check_token_file(const std::string& path, std::string_view bytes) {
  std::int32_t header[3] = {};
  if (std::ssize(bytes) >= kTokenFileHeader) std::memcpy(header, bytes.data(), sizeof header);
  if (header[0] != kTokenFileMagic || header[1] != 1) {
    throw Error(absl::StrCat(path, " is not an llm.c token file: it must start with 256 int32, the first two being ",
                             kTokenFileMagic, " and 1"));
  }
  const std::int64_t held = (std::ssize(bytes) - kTokenFileHeader) / 2;
  if (header[2] < 0 || header[2] > held)
    throw Error(absl::StrCat(path, " is too short: it declares ", header[2], " tokens but holds ", held));
  return header[2];
}

}  // namespace

Corpus::Corpus(const std::string& path) : name_(path.empty() ? "the built-in text" : path) {
  if (!path.empty()) file_ = meshgrad::map_file(path);
  std::string_view bytes =
      path.empty() ? default_text() : std::string_view(static_cast<const char*>(file_.raw_data()), file_.numel());
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  if (bytes.empty()) throw Error(name_ + " is empty");
  size_ = std::ssize(bytes);
  if (absl::EndsWithIgnoreCase(path, ".bin")) {
    size_ = check_token_file(path, bytes);
    width_ = 2;
    bytes.remove_prefix(kTokenFileHeader);
  } else if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    throw Error(name_ + " is UTF-16 text; save it as UTF-8");
  }
  data_ = reinterpret_cast<const unsigned char*>(bytes.data());
}

std::int64_t Corpus::operator[](std::int64_t index) const {
  return is_text() ? data_[index] : data_[2 * index] | data_[2 * index + 1] << 8;
}

void Corpus::check_ids(std::int64_t vocab) const {
  if (vocab >= 1 << (8 * width_) || size_ > kLargestScan) return;
  for (std::int64_t i = 0; i < size_; ++i) {
    if ((*this)[i] < vocab) continue;
    throw Error(absl::StrCat("token ", i, " of ", name_, " has the id ", (*this)[i],
                             ", which is outside the model's vocabulary of ", vocab));
  }
}

Batches::Batches(const Corpus& corpus, const BatchOptions& options)
    : corpus_(corpus),
      options_(options),
      tail_(static_cast<std::int64_t>(static_cast<double>(corpus.size()) * options.val_fraction)),
      head_(corpus.size() - tail_) {
  const std::int64_t needed = (options.sequential ? options.batch : 1) * options.context + 1;
  if (head_ < needed) {
    throw Error(absl::StrCat(corpus.name(), " is too short: it has ", head_, " tokens to train on, and a step needs ",
                             needed, "; lower --context", options.sequential ? " or --batch" : ""));
  }
  if (options.val_fraction > 0 && tail_ < 2) {
    throw Error(absl::StrCat(corpus.name(),
                             " is too short to keep 2 tokens for validation; raise --val_fraction or set it to 0"));
  }
}

void Batches::add_row(Batch& batch, std::int64_t first) const {
  for (std::int64_t i = first; i < first + batch.context; ++i) {
    const bool inside = i + 1 < corpus_.size();
    batch.inputs.push_back(inside ? corpus_[i] : 0);
    batch.targets.push_back(inside ? corpus_[i + 1] : kIgnored);
  }
}

Batch Batches::training(std::int64_t step) const {
  Batch batch{options_.context};
  const std::int64_t tokens = options_.batch * options_.context;
  // The standard fixes what this generator gives, so the order is the same with any compiler.
  std::mt19937_64 random(options_.seed * 0x9e3779b97f4a7c15 + step);
  for (std::int64_t row = 0; row < options_.batch; ++row) {
    add_row(batch, options_.sequential ? step % ((head_ - 1) / tokens) * tokens + row * options_.context
                                       : static_cast<std::int64_t>(random() % (head_ - options_.context)));
  }
  return batch;
}

std::int64_t Batches::validation_batches() const {
  const std::int64_t tokens = options_.batch * options_.context;
  return (validation_targets() + tokens - 1) / tokens;
}

Batch Batches::validation(std::int64_t index) const {
  Batch batch{options_.context};
  const std::int64_t first = head_ + index * options_.batch * options_.context;
  const std::int64_t end = std::min(first + options_.batch * options_.context, corpus_.size() - 1);
  for (std::int64_t start = first; start < end; start += options_.context) add_row(batch, start);
  return batch;
}

}  // namespace gpt
