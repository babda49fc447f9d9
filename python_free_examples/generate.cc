// Continues a prompt, on one rank or tensor parallel, printing each token as it comes. See docs/models.md.
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <utility>

#include "cli/flags.h"
#include "cli/output.h"
#include "meshgrad/models/models.h"

ABSL_FLAG(std::string, model, "",
          "A Hugging Face folder, as from ./run fetch openai-community/gpt2 or train_gpt --out");
ABSL_FLAG(std::string, adapter, "", "A PEFT folder with a LoRA adapter for the model");
ABSL_FLAG(std::string, prompt, "", "The text to continue, or with --chat_format the user's message");
ABSL_FLAG(std::string, chat_format, "", "chatml or llama3: print the assistant's answer to the prompt");
ABSL_FLAG(cli::Text, system, {}, "The chat's system message");
ABSL_FLAG(std::optional<std::int64_t>, tokens, std::nullopt, "The most tokens to add [50, or as many as fit]");
ABSL_FLAG(std::optional<double>, temperature, std::nullopt,
          "0 takes the likeliest token [0, or 1 with --top_k or --top_p]");
ABSL_FLAG(std::int64_t, top_k, 0, "Draw from this many of the likeliest tokens; 0 for all");
ABSL_FLAG(double, top_p, 1, "Draw from the fewest of the likeliest tokens whose probabilities reach this");
ABSL_FLAG(std::uint64_t, seed, 0, "Of the draws");
ABSL_FLAG(bool, ids, false, "Print the new tokens' ids as a JSON array, not the text");
ABSL_FLAG(std::string, dtype, "float32", "Of the weights and the arithmetic: float32, bfloat16 or float16");
ABSL_FLAG(std::string, mesh, "", "The axis tp, and for a model with experts ep, as in tp:2 [all ranks on tp]");
ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda");

namespace {

namespace mg = meshgrad;
namespace models = meshgrad::models;

models::Sampling read_sampling() {
  const std::int64_t top_k = cli::count("top_k", absl::GetFlag(FLAGS_top_k), 0);
  const double top_p = absl::GetFlag(FLAGS_top_p);
  if (!(top_p > 0 && top_p <= 1))
    throw mg::Error(absl::StrCat("--top_p must be above 0 and at most 1, but it is ", top_p));
  const bool draws = top_k > 0 || top_p < 1;
  return {cli::below("temperature", absl::GetFlag(FLAGS_temperature).value_or(draws ? 1 : 0)), top_k, top_p};
}

std::optional<models::ChatFormat> read_chat_format(const std::string& folder, const models::Tokenizer& tokenizer) {
  const std::string name = absl::GetFlag(FLAGS_chat_format);
  const std::optional<std::string> system = absl::GetFlag(FLAGS_system).given;
  if (name.empty() && !system.value_or("").empty()) throw mg::Error("--system needs --chat_format");
  if (name.empty()) return std::nullopt;
  const std::string usual = !system && name == "chatml" ? models::default_system_message(folder) : "";
  if (!usual.empty())
    cli::warn(absl::StrCat("to open the chat as the model's template does, add --system=\"", usual, "\""));
  return models::ChatFormat(name, tokenizer, std::string(models::checked_utf8(system.value_or(""), "--system")));
}

std::int64_t tokens_to_add(std::int64_t prompt, std::int64_t positions) {
  const std::int64_t count = cli::count(
      "tokens", absl::GetFlag(FLAGS_tokens).value_or(std::clamp<std::int64_t>(positions - prompt, 1, 50)), 0);
  if (prompt + count <= positions) return count;
  throw mg::Error(absl::StrCat("the prompt's ", prompt, " tokens and ", count,
                               " more do not fit in the model's context of ", positions,
                               " positions: shorten --prompt or lower --tokens"));
}

void print_ids(const models::LanguageModel& model, const models::Ids& prompt, models::GenerateOptions options) {
  const char* separator = "";
  options.on_token = [&](std::int64_t id) { cli::print(absl::StrCat(std::exchange(separator, ","), id)); };
  cli::print("[");
  models::generate(model, prompt, options);
  cli::print("]\n");
}

void print_text(const models::LanguageModel& model, const models::Ids& prompt, models::GenerateOptions options,
                const models::Tokenizer& tokenizer) {
  models::Utf8Stream stream;
  options.on_token = [&](std::int64_t id) {
    if (std::ranges::count(options.stop_tokens, id) == 0) cli::print(stream.add(tokenizer.bytes_of(id)));
  };
  models::generate(model, prompt, options);
  cli::print(stream.finish() + '\n');
}

}  // namespace

int main(int argc, char** argv) {
  const mg::Runtime runtime(argc, argv);
  cli::parse(argc, argv, "continues a prompt, tensor parallel over the ranks that mpirun starts");
  cli::check_same_flags({"model", "adapter"});
  const std::string folder = cli::required(FLAGS_model);
  const std::string text(models::checked_utf8(absl::GetFlag(FLAGS_prompt), "--prompt"));
  const mg::DType dtype = mg::parse_dtype(cli::one_of(FLAGS_dtype, {"float32", "bfloat16", "float16"}));
  models::GenerateOptions options{.sampling = read_sampling()};

  models::LanguageModelConfig config = models::read_config(folder);
  if (const std::string adapter = absl::GetFlag(FLAGS_adapter); !adapter.empty())
    config.lora = models::read_lora_config(adapter);
  const models::Tokenizer tokenizer(folder);
  if (tokenizer.is_bytes() && config.vocab > tokenizer.size())
    cli::warn(
        absl::StrCat(folder, " holds no tokenizer, so text is bytes, the first 256 of its ", config.vocab, " ids"));
  const std::optional<models::ChatFormat> chat = read_chat_format(folder, tokenizer);
  models::Ids prompt = chat ? chat->prompt({{"user", text}}) : tokenizer.encode(text);
  if (prompt.empty()) prompt = {models::opening_token(config, tokenizer)};
  options.max_new_tokens = tokens_to_add(std::ssize(prompt), config.max_context());
  options.ids = tokenizer.size();
  options.stop_tokens = models::stop_tokens(config, tokenizer);
  if (chat && chat->end_of_turn_id()) options.stop_tokens.push_back(*chat->end_of_turn_id());

  const mg::DefaultDevice device(cli::device(FLAGS_device));
  const mg::Mesh mesh(cli::mesh_axes(FLAGS_mesh, {"tp", "ep"}));
  if (mesh.has_axis("ep") && mesh.axis_size("ep") > 1 && !config.experts)
    throw mg::Error("the axis ep of --mesh splits experts, but this " + config.model_type + " has none: use tp");
  const models::LanguageModel model(models::make_plan(config, mesh, {.dtype = dtype, .for_inference = true}), config);
  model.eval();
  mg::manual_seed(absl::GetFlag(FLAGS_seed));
  if (absl::GetFlag(FLAGS_ids)) {
    print_ids(model, prompt, options);
  } else {
    cli::print(chat ? "" : text);
    print_text(model, prompt, options, tokenizer);
  }
}
