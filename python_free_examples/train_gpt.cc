// Trains GPT-2 on text, on any mesh. docs/train_gpt.md lists the flags.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <sstream>

#include "gpt/hugging_face.h"
#include "gpt/options.h"
#include "gpt/report.h"
#include "gpt/run_folder.h"
#include "gpt/sample.h"
#include "text/tokenizer_files.h"

namespace {

namespace mg = meshgrad;
using mg::pipeline::MicroBatch;
using mg::pipeline::Pipeline;
using mg::pipeline::Tensors;

gpt::Model make_model(const gpt::Options& options, const Pipeline& pipeline) {
  mg::nn::Plan plan = gpt::make_plan(pipeline, options.model.layers, options.sequence_parallel);
  plan.compute_dtype = options.dtype;
  if (options.zero == 3) plan.shard_parameters_over = "dp";
  gpt::Model model(plan, options.model);
  if (!options.init.empty()) gpt::load_weights(model, options.init);
  return model;
}

mg::optim::Optimizer make_optimizer(const gpt::Options& o, const gpt::Model& model) {
  std::vector<mg::optim::ParameterGroup> groups{{.weight_decay = o.weight_decay}, {.weight_decay = 0}};
  for (const mg::NamedTensor& parameter : model.named_parameters()) {
    const bool decays = parameter.name.ends_with("weight") && parameter.tensor.ndim() > 1;
    groups[decays ? 0 : 1].parameters.push_back(parameter);
  }
  mg::optim::StepOptions step{.max_grad_norm = o.clip > 0 ? o.clip : INFINITY, .shard_axis = o.zero == 1 ? "dp" : ""};
  if (o.dtype == mg::DType::kFloat16) step.loss_scale = {.initial = 4096, .growth_interval = 500};
  if (o.optimizer == "sgd") return mg::optim::SGD(groups, {.lr = o.lr, .momentum = o.momentum, .step = step});
  if (o.optimizer == "adamw")
    return mg::optim::AdamW(groups, {.lr = o.lr, .beta1 = o.beta1, .beta2 = o.beta2, .step = step});
  return mg::optim::DistributedFusedLamb(groups, {.lr = o.lr, .beta1 = o.beta1, .beta2 = o.beta2, .step = step});
}

std::vector<MicroBatch> distribute(const gpt::Batch& batch, const Pipeline& pipeline) {
  const auto place = [&](const std::vector<std::int64_t>& ids, mg::pipeline::Rows rows, const mg::Mesh& mesh) {
    mg::Placements by_row(mesh.num_axes());
    by_row[mesh.axis("dp")] = mg::Shard(0);
    const auto first = ids.begin() + rows.first * batch.context;
    return mg::from_vector(std::vector(first, first + rows.count * batch.context), {rows.count, batch.context}, mesh,
                           by_row);
  };
  std::vector<MicroBatch> parts;
  const auto count = static_cast<int>(std::min<std::int64_t>(batch.rows(), pipeline.schedule().microbatches));
  for (const mg::pipeline::Rows rows : mg::pipeline::split_rows(batch.rows(), count)) {
    parts.push_back({{place(batch.inputs, rows, pipeline.first_mesh())},
                     {place(batch.targets, rows, pipeline.last_mesh())},
                     rows.first});
  }
  return parts;
}

// The sum over rows stays pending, so no rank waits for another between forward and backward.
mg::DistTensor summed_loss(const Tensors& logits, const Tensors& targets) {
  const mg::KeepPartial keep;
  return mg::cross_entropy(logits[0], targets[0], {.reduction = mg::Reduction::kSum});
}

class Trainer {
 public:
  Trainer(const gpt::Options& options, const gpt::Batches& batches, const Pipeline& pipeline, const gpt::Model& model)
      : options_(options),
        batches_(batches),
        pipeline_(pipeline),
        model_(model),
        layers_(model.layers(options.recompute)),
        optimizer_(make_optimizer(options, model)) {}

  mg::optim::Optimizer& optimizer() { return optimizer_; }

  gpt::StepMetrics step(std::int64_t step) {
    const auto start = std::chrono::steady_clock::now();
    const mg::CommStats before = mg::comm_stats();
    mg::reset_peak_memory(options_.device);

    const std::int64_t tokens = options_.batches.batch * options_.batches.context;
    const mg::DistTensor scale = optimizer_.loss_scale();
    const mg::DistTensor scaled_loss = pipeline_.train(layers_, distribute(batches_.training(step), pipeline_),
                                                       [&](const Tensors& logits, const Tensors& targets) {
                                                         const mg::KeepPartial keep;
                                                         return optimizer_.scale(summed_loss(logits, targets) / tokens);
                                                       });
    optimizer_.set_lr_factor(options_.cosine ? mg::optim::cosine_schedule(step, options_.steps, options_.warmup, 0.1)
                                             : mg::optim::constant_schedule(step, options_.warmup));
    optimizer_.step();
    optimizer_.zero_grad();

    gpt::StepMetrics metrics{step, mg::item<double>(scaled_loss), mg::item<double>(optimizer_.grad_norm())};
    if (options_.dtype == mg::DType::kFloat16) metrics.loss /= mg::item<double>(scale);
    const mg::CommStats traffic = mg::comm_stats() - before;
    metrics.collectives = traffic.collectives();
    metrics.comm_bytes = traffic.bytes;
    metrics.peak_bytes = mg::memory_stats(options_.device).peak_bytes;
    metrics.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return metrics;
  }

  double validation_loss() const {
    model_.eval();
    double total = 0;
    for (std::int64_t i = 0; i < batches_.validation_batches(); ++i) {
      const std::vector<MicroBatch> parts = distribute(batches_.validation(i), pipeline_);
      const std::vector<Tensors> logits = pipeline_.evaluate(layers_, parts);
      for (std::size_t part = 0; part < parts.size(); ++part)
        total += mg::item<double>(summed_loss(logits[part], parts[part].targets));
    }
    model_.train();
    return total / static_cast<double>(batches_.validation_targets());
  }

 private:
  const gpt::Options& options_;
  const gpt::Batches& batches_;
  const Pipeline& pipeline_;
  const gpt::Model& model_;
  std::vector<mg::pipeline::Layer> layers_;
  mg::optim::Optimizer optimizer_;
};

// Each token costs a forward pass, so a short run or a large model gets a short sample.
std::int64_t sample_length(const gpt::Options& options, std::int64_t parameters) {
  if (options.sample >= 0) return options.sample;
  const std::int64_t affordable = 100'000'000'000 / parameters / options.batches.context;
  return std::clamp<std::int64_t>(std::min(affordable, options.steps), 16, 240);
}

}  // namespace

int main(int argc, char** argv) {
  const mg::Runtime runtime(argc, argv);
  const gpt::Options options = gpt::parse_options(argc, argv);
  const mg::DefaultDevice device(options.device);
  const mg::Mesh mesh(options.mesh);
  mg::pipeline::split_rows(options.batches.batch, options.pipeline.microbatches);  // refuses too many
  const Pipeline pipeline(mesh, options.model.layers, options.pipeline);
  const text::BytePairTokenizer tokenizer = text::read_byte_pair(options.init);
  const gpt::Corpus corpus(options.data, tokenizer);
  corpus.check_ids(options.model.vocab);
  const gpt::Batches batches(corpus, options.batches);
  gpt::RunFolder out(options);

  mg::manual_seed(options.batches.seed);
  const gpt::Model model = make_model(options, pipeline);
  Trainer trainer(options, batches, pipeline, model);
  const std::int64_t first_step = out.start(model, trainer.optimizer(), corpus);

  std::int64_t parameters = 0;
  for (const mg::NamedTensor& parameter : model.named_parameters()) parameters += parameter.tensor.numel();
  gpt::Report report(options.metrics, first_step, options.steps, options.batches.batch * options.batches.context);
  std::ostringstream title;
  title << "Training " << parameters << " parameters on " << corpus.name() << " (" << corpus.size() << " tokens), mesh "
        << mesh << ", " << options.dtype << " on " << options.device;
  report.say(title.str());
  if (first_step > 0) report.say("Resuming from step " + std::to_string(first_step));

  for (std::int64_t step = first_step; step < options.steps; ++step) {
    gpt::StepMetrics metrics = trainer.step(step);
    if (step + 1 == options.steps && batches.validation_targets() > 0) metrics.val_loss = trainer.validation_loss();
    report.add(metrics);
    if (out.after_step(step + 1)) continue;
    report.say("\nStopped by a signal, and saved step " + std::to_string(step + 1) + "; --resume continues from there");
    return 0;
  }
  out.export_finished(model);

  const bool knows_text = corpus.is_text() || !tokenizer.is_bytes();
  if (const std::int64_t length = sample_length(options, parameters); knows_text && length > 0) {
    model.eval();
    report.say("\nSample:\n" + gpt::sample_text(model, tokenizer, options.batches.context, length));
  }
}
