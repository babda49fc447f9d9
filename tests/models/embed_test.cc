#include "models/fixture.h"

namespace meshgrad::test {
namespace {

void expect_reference(const ModelFolder& model, const Outcome& outcome, std::size_t repeats = 1) {
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<std::vector<double>> found = parse_rows(outcome.out);
  const std::vector<std::vector<double>> expected = model.expected_rows("embeddings");
  ASSERT_EQ(found.size(), repeats * expected.size());
  for (std::size_t line = 0; line < found.size(); ++line) {
    const std::vector<double>& row = expected[line % expected.size()];
    ASSERT_EQ(found[line].size(), row.size());
    for (std::size_t i = 0; i < row.size(); ++i) ASSERT_NEAR(found[line][i], row[i], 1e-5) << "line " << line + 1;
  }
}

std::string reference_lines(const ModelFolder& model, const std::string& end) {
  std::string text;
  for (const std::string& line : model.expected_strings("lines")) text += line + end;
  return text;
}

TEST(Embed, MatchesTransformersOnAnyMesh) {
  const ModelFolder model("tiny_bert");
  const std::string input = "--input=" + model.write("lines", reference_lines(model, "\n"));
  const Outcome alone = run(1, {"embed", model.flag(), input});
  expect_reference(model, alone);
  EXPECT_NE(alone.err.find("is cut to the context of 40"), std::string::npos) << "a line that is cut gets a warning";
  // Neither the 3 heads nor the last batch's one line divide evenly.
  expect_reference(model, run(4, {"embed", model.flag(), input, "--mesh=tp:2,dp:2", "--batch=7"}));
  expect_reference(model, run(4, {"embed", model.flag(), input, "--mesh=tp:4"}));
}

TEST(Embed, ALongWindowsFileKeepsItsOrder) {
  const ModelFolder model("tiny_bert");
  std::string text = "\xef\xbb\xbf";
  for (int i = 0; i < 5; ++i) text += reference_lines(model, "\r\n");
  text.resize(text.size() - 2);
  expect_reference(model, run(1, {"embed", model.flag(), "--input=" + model.write("lines", text), "--batch=2"}), 5);
  const Outcome nothing = run(1, {"embed", model.flag(), "--input=" + model.write("lines", "")});
  EXPECT_EQ(nothing.status, 0);
  EXPECT_EQ(nothing.out, "");
}

TEST(Embed, BadInputIsNamedOnce) {
  const ModelFolder model("tiny_bert");
  const std::string input = "--input=" + model.write("lines", "a\n");
  const auto refuses = [&](int ranks, const std::string& flag, const std::string& words) {
    expect_refusal(ranks, {"embed", model.flag(), input, flag}, words);
  };
  refuses(1, "--context=49", "only 48 positions");
  refuses(1, "--input=" + model.path("missing"), "No such file");
  refuses(1, "--input=" + model.write("wide", "\xff\xfe"), "UTF-16");
  refuses(1, ModelFolder("tiny_gpt2").flag(), "model_type is \"gpt2\"");
  model.replace("model.safetensors", "1.output.dense.bias", "1.output.dense.lost");
  refuses(1, input, "encoder.layer.1.output.dense.bias");
  model.replace("config.json", "\"intermediate_size\": 25", "\"intermediate_size\": 26");
  refuses(2, input, "intermediate.dense.weight is float32[25,12]");
  model.write("modules.json", R"([{"type": "sentence_transformers.models.Pooling", "path": "pool"}])");
  std::filesystem::create_directory(model.path("pool"));
  model.write("pool/config.json", R"({"pooling_mode_cls_token": true})");
  refuses(1, input, "pooling_mode_cls_token is true");
}

}  // namespace
}  // namespace meshgrad::test
