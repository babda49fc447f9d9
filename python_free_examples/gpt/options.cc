#include "gpt/options.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>

#include "cli/flags.h"
#include "cli/output.h"
#include "gpt/model_flags.h"
#include "gpt/planning_flags.h"

using OptionalSize = std::optional<std::int64_t>;

ABSL_FLAG(
    std::string, data, "",
    "Text, token files (.bin) or samples (.jsonl); a pattern may name several. By default, meshgrad's own manual");
ABSL_FLAG(std::string, token_dtype, "", "uint16 or uint32: the data is token ids with no header");
ABSL_FLAG(std::string, chat_format, "", "chatml or llama3: how samples' messages become text");
ABSL_FLAG(cli::Text, system, {}, "The system message of each chat that has none");
ABSL_FLAG(std::optional<double>, val_fraction, std::nullopt, "The tail kept for validation; 0 turns it off [0.1]");
ABSL_FLAG(std::string, val_data, "", "Validate on these files, and train on all of --data");
ABSL_FLAG(std::int64_t, val_every, 0, "Steps between validations; 0 for only at the end");
ABSL_FLAG(std::int64_t, val_batches, 0, "The most batches in a validation; 0 for all");
ABSL_FLAG(std::string, order, "random", "random or sequential");
ABSL_FLAG(OptionalSize, context, std::nullopt,
          "Tokens in a row [64], or the most in a sample [1024]; no more than the model's limit");
ABSL_FLAG(std::int64_t, batch, 12, "Rows or samples in a step, over all ranks");
ABSL_FLAG(std::int64_t, steps, 800, "Optimizer steps");
ABSL_FLAG(std::uint64_t, seed, 0, "Of the fresh model, dropout, the random order and the sample");
ABSL_FLAG(std::string, optimizer, "adamw",
          "adamw, sgd, lamb, or muon for the blocks' matrices with adamw for the rest");
ABSL_FLAG(std::optional<double>, lr, std::nullopt, "Peak learning rate [2e-3, or 1e-4 with --init]");
ABSL_FLAG(OptionalSize, warmup, std::nullopt, "Steps over which the rate rises [a twentieth of --steps]");
ABSL_FLAG(std::string, schedule, "cosine", "cosine, which ends at a tenth of --lr, or constant");
ABSL_FLAG(double, beta1, 0.9, "Of AdamW and LAMB");
ABSL_FLAG(double, beta2, 0.99, "Of AdamW and LAMB");
ABSL_FLAG(std::optional<double>, momentum, std::nullopt, "Of SGD [0] and Muon [0.95]");
ABSL_FLAG(double, weight_decay, 0.1, "Of matrices and embeddings; biases and norm gains do not decay");
ABSL_FLAG(std::optional<double>, router_loss, std::nullopt,
          "Adds this times the mean of the layers' router losses, for a model with experts [0]");
ABSL_FLAG(double, clip, 1, "Largest gradient norm; 0 turns clipping off");
ABSL_FLAG(std::string, mesh, "",
          "Any of the axes dp, tp, pp, cp and ep, as in dp:2,tp:2; or auto, for the fastest plan that fits [all ranks "
          "on dp]");
ABSL_FLAG(std::string, zero, "0",
          "What is sharded over dp, cp and ep: 0 nothing, 1 the optimizer's state, 3 the parameters too")
    .OnUpdate([] { gpt::given_flags().insert("zero"); });
ABSL_FLAG(bool, sequence_parallel, false, "Shard the activations between layers by position, over tp").OnUpdate([] {
  gpt::given_flags().insert("sequence_parallel");
});
ABSL_FLAG(bool, recompute, false, "Recompute each block in backward, to save memory").OnUpdate([] {
  gpt::given_flags().insert("recompute");
});
ABSL_FLAG(std::int64_t, microbatches, 1, "Parts of a batch. Without pp they accumulate gradients").OnUpdate([] {
  gpt::given_flags().insert("microbatches");
});
ABSL_FLAG(OptionalSize, chunks, std::nullopt, "Runs of layers on each pipeline stage [1, or 2 for zb_v]").OnUpdate([] {
  gpt::given_flags().insert("chunks");
});
ABSL_FLAG(std::string, pipeline, "1f1b",
          "gpipe, 1f1b, interleaved, or the zero-bubble zb_h1 and zb_v; 1f1b interleaves when --chunks is above 1")
    .OnUpdate([] { gpt::given_flags().insert("pipeline"); });
ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda").OnUpdate([] { gpt::given_flags().insert("device"); });
ABSL_FLAG(std::string, dtype, "float32", "To compute in: float32, bfloat16 or float16. Weights stay float32");
ABSL_FLAG(std::string, out, "", "The folder for checkpoints and the finished model. Without it nothing is saved");
ABSL_FLAG(std::int64_t, save_every, 0, "Steps between checkpoints; 0 for only at the end, and on SIGTERM or SIGUSR1");
ABSL_FLAG(std::int64_t, keep, 3, "How many checkpoints remain after a save");
ABSL_FLAG(bool, resume, false, "Continue from the newest whole checkpoint in --out, if there is one");
ABSL_FLAG(std::string, metrics, "", "Write one JSON line for each step to this file");
ABSL_FLAG(std::string, tensorboard, "", "Write the metrics to this folder as TensorBoard scalars");
ABSL_FLAG(std::string, trace, "", "Write a Chrome trace of all ranks to this file, and print a summary of rank 0's");
ABSL_FLAG(bool, dry_run, false, "Plan --mesh in this one process, with no tensor data: collectives, bytes and memory");
ABSL_FLAG(OptionalSize, sample, std::nullopt, "Tokens of text to print at the end [up to 240, as time allows]");

namespace gpt {
namespace {

using cli::count;
using cli::one_of;

double below(const absl::Flag<double>& flag, double limit = INFINITY) {
  return cli::below(absl::GetFlagReflectionHandle(flag).Name(), absl::GetFlag(flag), limit);
}

void read_data_flags(Options& o) {
  o.data = absl::GetFlag(FLAGS_data);
  const std::string val_data = absl::GetFlag(FLAGS_val_data);
  o.batches = {.batch = count("batch", absl::GetFlag(FLAGS_batch), 1),
               .sequential = one_of(FLAGS_order, {"random", "sequential"}) == "sequential",
               .val_fraction = cli::below("val_fraction",
                                          absl::GetFlag(FLAGS_val_fraction).value_or(val_data.empty() ? 0.1 : 0), 1),
               .seed = absl::GetFlag(FLAGS_seed),
               .val_data = val_data};
  if (!val_data.empty() && o.batches.val_fraction > 0) throw mg::Error("give --val_data or --val_fraction, not both");
  o.val_every = count("val_every", absl::GetFlag(FLAGS_val_every), 0, INT32_MAX);
  o.val_batches = count("val_batches", absl::GetFlag(FLAGS_val_batches), 0, INT32_MAX);

  if (!absl::GetFlag(FLAGS_token_dtype).empty()) {
    const bool is_wide = one_of(FLAGS_token_dtype, {"uint16", "uint32"}) == "uint32";
    o.batches.token_dtype = is_wide ? models::TokenDType::kUInt32 : models::TokenDType::kUInt16;
    if (o.data.empty() || models::holds_samples(o.data)) throw mg::Error("--token_dtype needs token files in --data");
  }
  o.system = absl::GetFlag(FLAGS_system).given;
  if (!absl::GetFlag(FLAGS_chat_format).empty()) {
    o.chat_format = one_of(FLAGS_chat_format, {"chatml", "llama3"});
    if (!models::holds_samples(o.data) && !models::holds_samples(val_data))
      throw mg::Error("--chat_format needs samples: one JSON object a line, in a --data file that ends in .jsonl");
  } else if (!o.system.value_or("").empty()) {
    throw mg::Error("--system needs --chat_format");
  }
}

mg::pipeline::PipelineOptions read_pipeline_flags() {
  using mg::pipeline::ScheduleKind;
  const std::string name = one_of(FLAGS_pipeline, {"gpipe", "1f1b", "interleaved", "zb_h1", "zb_v"});
  mg::pipeline::PipelineOptions options;
  if (name == "gpipe") options.schedule = ScheduleKind::kGPipe;
  if (name == "zb_h1") options.schedule = ScheduleKind::kZbH1;
  if (name == "zb_v") options.schedule = ScheduleKind::kZbV;
  options.chunks = static_cast<int>(count("chunks", absl::GetFlag(FLAGS_chunks).value_or(name == "zb_v" ? 2 : 1), 1));
  if (name == "zb_v" && options.chunks != 2)
    throw mg::Error("--pipeline=zb_v has 2 chunks on each stage; leave out --chunks");
  options.microbatches = static_cast<int>(count("microbatches", absl::GetFlag(FLAGS_microbatches), 1));
  return options;
}

double read_router_loss(const mg::models::LanguageModelConfig& model) {
  const std::optional<double> given = absl::GetFlag(FLAGS_router_loss);
  const double coefficient = cli::below("router_loss", given.value_or(0));
  const bool has_experts = model.layers_with_experts() > 0;
  if (coefficient > 0 && !has_experts)
    throw mg::Error("--router_loss needs a model with experts, but this " + model.model_type + " has none");
  const std::string settings = absl::StrReplaceAll(model.json, {{" ", ""}, {"\t", ""}, {"\r", ""}, {"\n", ""}});
  if (!given && has_experts && absl::StrContains(settings, R"("output_router_logits":true)"))
    cli::warn("the config's output_router_logits adds no router loss here: give --router_loss, or 0 for none");
  return coefficient;
}

// These layouts give the right result, but not the saving that their flags suggest.
void warn_of_wasteful_layout(const Options& o) {
  // The end, for an axis that is absent or has one rank.
  const auto find = [&](std::string_view name) {
    return std::ranges::find_if(o.mesh, [&](const mg::MeshAxis& axis) { return axis.name == name && axis.size > 1; });
  };
  const auto has = [&](std::string_view name) { return find(name) != o.mesh.end(); };
  if (has("ep") && o.model.layers_with_experts() == 0)
    cli::warn("this " + o.model.model_type +
              " has no experts, so the axis ep of --mesh only splits the batch, like dp");
  if (o.sequence_parallel && has("cp") && find("tp") < find("cp"))
    cli::warn("with --sequence_parallel, name cp before tp in --mesh: this order sends more");
  const std::string schedule = absl::GetFlag(FLAGS_pipeline);
  if (schedule.starts_with("zb_") && !has("pp"))
    cli::warn("--pipeline=" + schedule + " has no bubble to fill, because --mesh has no pp of 2 or more");
}

void read_saving_flags(Options& o) {
  o.out = absl::GetFlag(FLAGS_out);
  o.save_every = count("save_every", absl::GetFlag(FLAGS_save_every), 0, INT32_MAX);
  o.keep = static_cast<int>(count("keep", absl::GetFlag(FLAGS_keep), 1));
  o.resume = absl::GetFlag(FLAGS_resume);
  if (o.out.empty() && (o.resume || o.save_every > 0))
    throw mg::Error(absl::StrCat(o.resume ? "--resume" : "--save_every", " needs a folder: add --out=DIR"));
}

}  // namespace

Options parse_options(int argc, char** argv) {
  given_flags().clear();  // defining a flag also counts as setting it
  cli::parse(argc, argv, "trains a language model, on the ranks that mpirun starts");
  // Hosts may mount the same files in different places. Their contents are compared later.
  cli::check_same_flags({"data", "val_data", "init", "config", "adapter", "out", "tensorboard", "trace", "machine"},
                        {"metrics"});
  Options o{.metrics = absl::GetFlag(FLAGS_metrics), .tensorboard = absl::GetFlag(FLAGS_tensorboard)};
  read_data_flags(o);
  const OptionalSize context = absl::GetFlag(FLAGS_context);
  const std::int64_t usual_context = models::holds_samples(o.data) ? 1024 : 64;
  o.model = read_model_flags(count("context", context.value_or(usual_context), 1));
  o.init = o.model.folder;
  o.batches.context = context.value_or(std::min(usual_context, o.model.max_context()));
  if (o.batches.context > o.model.max_context()) {
    throw mg::Error(
        absl::StrCat("--context is ", *context, ", but the model has only ", o.model.max_context(), " positions"));
  }
  count("batch times --context", o.batches.batch * o.batches.context, 1, 1 << 28);
  o.steps = count("steps", absl::GetFlag(FLAGS_steps), 1, INT32_MAX);
  o.sample = absl::GetFlag(FLAGS_sample) ? count("sample", *absl::GetFlag(FLAGS_sample), 0) : -1;

  o.trace = absl::GetFlag(FLAGS_trace);
  o.dry_run = absl::GetFlag(FLAGS_dry_run);
  read_saving_flags(o);

  o.optimizer = one_of(FLAGS_optimizer, {"adamw", "sgd", "lamb", "muon"});
  o.lr = cli::below("lr", absl::GetFlag(FLAGS_lr).value_or(o.init.empty() ? 2e-3 : 1e-4));
  o.warmup = count("warmup", absl::GetFlag(FLAGS_warmup).value_or(o.steps / 20), 0, INT32_MAX);
  o.cosine = one_of(FLAGS_schedule, {"cosine", "constant"}) == "cosine";
  o.beta1 = below(FLAGS_beta1, 1);
  o.beta2 = below(FLAGS_beta2, 1);
  o.momentum = cli::below("momentum", absl::GetFlag(FLAGS_momentum).value_or(o.optimizer == "muon" ? 0.95 : 0), 1);
  if (o.momentum > 0 && o.optimizer != "sgd" && o.optimizer != "muon")
    cli::warn("--momentum has no effect on " + o.optimizer + ", whose momentum is --beta1");
  o.weight_decay = below(FLAGS_weight_decay);
  o.router_loss = read_router_loss(o.model);
  o.clip = below(FLAGS_clip);

  read_mesh_flags(FLAGS_mesh, o);
  o.pipeline = read_pipeline_flags();
  o.zero = std::stoi(one_of(FLAGS_zero, {"0", "1", "3"}));
  o.sequence_parallel = absl::GetFlag(FLAGS_sequence_parallel);
  o.recompute = absl::GetFlag(FLAGS_recompute);
  o.dtype = mg::parse_dtype(one_of(FLAGS_dtype, {"float32", "bfloat16", "float16"}));
  o.device = cli::device(FLAGS_device);
  if (!o.planning.is_auto) warn_of_wasteful_layout(o);
  return o;
}

}  // namespace gpt
