"""Writes a small random GPT-2 and BERT, each with a tokenizer and with what `transformers` makes of some texts.

    make_text_reference.py OUT_DIR TEXT_FILE

The tokenizers learn from TEXT_FILE. The results are OUT_DIR/{tiny_bpe_gpt2,tiny_bert}/expected.json.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from hard_texts import TEXTS
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from transformers import AutoTokenizer, BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

POSITIONS, SENTENCE_LIMIT = 48, 40


def save(model: GPT2LMHeadModel | BertModel, folder: Path) -> AutoTokenizer:
    with torch.no_grad():  # zero biases would hide one that is added once per rank
        for p in model.parameters():
            p += (0.6 if p.ndim > 1 else 0.1) * torch.randn_like(p)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str() + "\n")
    model.double().eval()
    return tokenizer


def write_gpt2(folder: Path, corpus: list[str]) -> None:
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(corpus, vocab_size=601, special_tokens=["<|endoftext|>"], show_progress=False)
    learner.save_model(str(folder))
    config = GPT2Config(
        n_layer=2, n_head=3, n_embd=12, vocab_size=601, n_positions=POSITIONS, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    tokenizer = save(model, folder)
    prompt = " Café 😀 is"
    ids = torch.tensor([tokenizer.encode(prompt)])
    greedy = model.generate(ids, max_new_tokens=30, do_sample=False, pad_token_id=0)[0]
    window = torch.tensor([tokenizer.encode(TEXTS[3])[:17]])
    expected = {
        "texts": TEXTS,
        "ids": [tokenizer.encode(text) for text in TEXTS],
        "prompt": prompt,
        "greedy_ids": greedy[ids.shape[1] :].tolist(),
        "greedy_text": tokenizer.decode(greedy, clean_up_tokenization_spaces=False),
        "loss_of_text_3": model(window, labels=window).loss.item(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_bert(folder: Path, corpus: list[str]) -> None:
    learner = BertWordPieceTokenizer()
    learner.train_from_iterator(corpus, vocab_size=500, show_progress=False)
    learner.save_model(str(folder))
    config = BertConfig(
        num_hidden_layers=2,
        num_attention_heads=3,
        hidden_size=12,
        intermediate_size=25,
        vocab_size=500,
        max_position_embeddings=POSITIONS,
    )
    model = BertModel(config)
    tokenizer = save(model, folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": SENTENCE_LIMIT}) + "\n")
    lines = [text for text in TEXTS if "\n" not in text] + ["the mesh", "a rank of the mesh"]
    states = [
        model(**tokenizer([x], truncation=True, max_length=SENTENCE_LIMIT, return_tensors="pt"))[0] for x in lines
    ]
    expected = {
        "texts": TEXTS,
        "ids": [tokenizer.encode(text) for text in TEXTS],
        "lines": lines,
        "embeddings": [[round(v, 8) for v in torch.nn.functional.normalize(s.mean(1))[0].tolist()] for s in states],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, write in (("tiny_bpe_gpt2", write_gpt2), ("tiny_bert", write_bert)):
        shutil.rmtree(Path(sys.argv[1]) / name, ignore_errors=True)
        (Path(sys.argv[1]) / name).mkdir()
        write(Path(sys.argv[1]) / name, [Path(sys.argv[2]).read_text(), *TEXTS, *TEXTS])
