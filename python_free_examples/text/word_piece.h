#pragma once

#include "text/vocabulary.h"

namespace text {

struct WordPieceOptions {
  bool lowercase = true;
  bool strip_accents = true;
  bool isolate_ideographs = true;
};

// BERT's tokenizer: it normalises text, cuts it at spaces and punctuation, and covers each word with the longest
// pieces.
class WordPieceTokenizer {
 public:
  // The `special` tokens are found in the text as it is, and the `added` ones once it is normalised.
  WordPieceTokenizer(Vocabulary vocabulary, const WordPieceOptions& options, AddedTokens special,
                     const AddedTokens& added);

  // From [CLS] to [SEP]. The text must be UTF-8.
  Ids encode(std::string_view text) const;

 private:
  std::string normalize(std::string_view text) const;
  void encode_words(std::string_view text, Ids& ids) const;
  void encode_word(std::string_view word, Ids& ids) const;
  std::int32_t id_of(const std::string& token) const;

  Vocabulary vocabulary_;
  WordPieceOptions options_;
  AddedTokens special_;
  AddedTokens added_;
  std::int32_t unknown_ = id_of("[UNK]");
  std::int32_t first_ = id_of("[CLS]");
  std::int32_t last_ = id_of("[SEP]");
};

}  // namespace text
