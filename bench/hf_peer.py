"""PyTorch's time for a published decoder on one thread: hf_peer.py MODEL_DIR WORKLOAD...

A workload is lm/{full,lora,decode}/{float32,bfloat16}. Training is an AdamW step on 2 x 256 tokens, with float32
weights and autocast for bfloat16; the adapter has rank 8 on q_proj and v_proj. Decoding is one of 64 greedy tokens,
with weights of that dtype. Prints one JSON line for each: {"name": ..., "ranks": 1, "seconds": median}.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import peft
import torch
import transformers

BATCH, CONTEXT, NEW_TOKENS = 2, 256, 64


def build(folder: str, work: str, dtype: torch.dtype) -> Callable[[], object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype if work == "decode" else torch.float32
    )
    ids = torch.randint(model.config.vocab_size, (BATCH, CONTEXT))
    if work == "decode":
        return lambda: model.generate(
            ids[:1, :4], do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )
    if work == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(folder: str, names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names:
        _, work, dtype = name.split("/")
        step = build(folder, work, getattr(torch, dtype))
        times = []
        for _ in range(5):
            start = time.perf_counter()
            step()
            times.append((time.perf_counter() - start) / (NEW_TOKENS if work == "decode" else 1))
        print(json.dumps({"name": name, "ranks": 1, "seconds": statistics.median(times[2:])}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
