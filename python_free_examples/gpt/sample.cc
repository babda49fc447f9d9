#include "gpt/sample.h"

#include <algorithm>
#include <bit>

namespace gpt {
namespace {

constexpr double kTemperature = 0.7;

// The length of the printable character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return (lead >= 0x20 && lead != 0x7f) || lead == '\n' || lead == '\t' ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr char32_t kLeast[] = {0, 0, 0xa0, 0x800, 0x10000};
  return code >= kLeast[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const std::size_t length = printable_length(bytes);
    if (bytes[0] != '\r') text += length > 0 ? bytes.substr(0, length) : "?";
    bytes.remove_prefix(std::max<std::size_t>(1, length));
  }
  return text;
}

}  // namespace

std::string sample_text(const Model& model, std::int64_t context, std::int64_t tokens) {
  const mg::NoGrad no_grad;
  std::vector<std::int64_t> window{std::min<std::int64_t>('\n', model.tokens.weight.tensor().size(0) - 1)};
  std::string bytes;
  while (std::ssize(bytes) < tokens) {
    const mg::DistTensor ids = mg::from_vector(window, {1, std::ssize(window)}, model.tokens.mesh());
    const mg::DistTensor logits = mg::cast(mg::slice(mg::select(model(ids), 1, -1), 1, 0, 256), mg::DType::kFloat32);
    // The largest logit after Gumbel noise is a draw from the softmax.
    const mg::DistTensor noise = -mg::log(-mg::log(mg::rand(logits.shape(), logits.mesh())));
    window.push_back(mg::item<std::int64_t>(mg::argmax(logits / kTemperature + noise)));
    bytes += static_cast<char>(window.back());
    if (std::ssize(window) > context) window.erase(window.begin());
  }
  return printable(bytes);
}

}  // namespace gpt
