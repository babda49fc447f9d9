"""PyTorch's time on the benchmark workloads.

    torchrun --master-addr 127.0.0.1 --nproc-per-node N torch_peer.py [--device=cuda] [NAME_PREFIX ...]

One rank needs no torchrun. Rank 0 prints one JSON line per workload: {"name": ..., "ranks": N, "seconds": median}.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt_sizes import GPU_MODEL, MODELS, timed_steps
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

Step = Callable[[], object]
# name, builder of the timed step, repeats, how many units one step holds
Workload = tuple[str, Callable[[], Step], int, int]


class Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.ln1(x)
        q, k, v = (p(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh"))


class Embed(nn.Module):
    def __init__(self, vocab: int, length: int, width: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocab, width), nn.Embedding(length, width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.token(ids) + self.position(torch.arange(ids.shape[1], device=ids.device))


def lm_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def gpt(size: str, layout: str, mesh: DeviceMesh) -> Step:
    layers, heads, width, vocab, batch, length = MODELS[size]
    torch.manual_seed(0)
    embed, head = Embed(vocab, length, width), nn.Linear(width, vocab, bias=False)
    blocks = [Block(heads, width) for _ in range(layers)]
    for table in (embed.token, embed.position):
        nn.init.normal_(table.weight, std=0.02)
    if layout in ("dp", "fsdp"):
        batch //= mesh.size()
    ids, targets = torch.randint(vocab, (2, batch, length))
    if layout == "pp":
        return pipeline([embed, *blocks, nn.LayerNorm(width), head], layers, ids, targets)

    head.weight = embed.token.weight
    model: nn.Module = nn.Sequential(embed, *blocks, nn.LayerNorm(width), head)
    if layout == "dp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if layout == "fsdp":
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    if layout == "tp":
        plan = {n: ColwiseParallel() for n in ("q", "k", "v", "up")} | {n: RowwiseParallel() for n in ("out", "down")}
        for block in blocks:
            parallelize_module(block, mesh, plan)
    if layout == "bf16_compiled":
        model.compile()
    kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == sharded] for sharded in (False, True)]
    optimizer = torch.optim.AdamW([{"params": k} for k in kinds if k], lr=1e-4, fused=True)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=layout.startswith("bf16")):
            loss = lm_loss(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline(modules: list[nn.Module], layers: int, ids: torch.Tensor, targets: torch.Tensor) -> Step:
    """Two chunks per rank, four micro-batches; the head is not tied to the embedding."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    chunks = 2 * ranks
    cuts = [0, *(1 + layers * i // chunks for i in range(1, chunks)), len(modules)]
    mine = {i: nn.Sequential(*modules[cuts[i] : cuts[i + 1]]) for i in range(rank, chunks, ranks)}
    stages = [PipelineStage(m, i, chunks, torch.device("cpu")) for i, m in mine.items()]
    schedule = ScheduleInterleaved1F1B(stages, 4, loss_fn=lm_loss)
    optimizer = torch.optim.AdamW([p for m in mine.values() for p in m.parameters()], lr=1e-4, fused=True)

    def step() -> None:
        schedule.step(*([ids] if rank == 0 else []), target=targets if rank == ranks - 1 else None)
        optimizer.step()
        optimizer.zero_grad()

    return step


def op_chain(mesh: DeviceMesh | None) -> Step:
    x, y = torch.randn(8, 8), torch.rand(8, 8)
    if mesh is not None:
        x, y = (distribute_tensor(t, mesh, [Shard(0)]) for t in (x, y))
    x.requires_grad_()

    def step() -> None:
        h = x
        for _ in range(50):
            h = h * y + y
        h.sum().backward()

    return step


def reshard(mesh: DeviceMesh, source: object, target: object, side: int) -> Step:
    full = torch.randn(side, side)
    x = DTensor.from_local(full, mesh, [source]) if source == Partial() else distribute_tensor(full, mesh, [source])
    return lambda: x.redistribute(mesh, [target]).to_local()


def fused(name: str) -> Step:
    scale, bias = torch.randn(2, 768)
    if name == "embedding_eltwise_layernorm":
        tables = [torch.randn(rows, 768) for rows in (30522, 512, 2)]
        ids = [torch.randint(len(t), (32, 128)) for t in tables]
        return lambda: F.layer_norm(
            F.embedding(ids[0], tables[0]).add_(F.embedding(ids[1], tables[1])).add_(F.embedding(ids[2], tables[2])),
            (768,),
            scale,
            bias,
        )
    if name == "fc_elementwise_layernorm":
        x, y, w = torch.randn(4096, 768), torch.randn(4096, 768), torch.randn(768, 768)
        return lambda: F.layer_norm(torch.addmm(bias, x, w).add_(y), (768,), scale, bias)
    maps = [torch.randn(32, 24, side, side) for side in (38, 19, 10, 5, 3, 1)]
    return lambda: torch.cat([m.permute(0, 2, 3, 1).flatten(1) for m in maps], dim=1)


def own_lion() -> Step:
    """Lion as a user would write it, in place, on 48 matrices of 28 million elements in all."""
    states = [(torch.randn(768, 768), torch.randn(768, 768), torch.zeros(768, 768)) for _ in range(48)]
    lr, decay = 1e-4, 0.1

    def step() -> None:
        for weight, grad, momentum in states:
            weight.mul_(1 - lr * decay).add_(momentum.lerp(grad, 0.1).sign_(), alpha=-lr)
            momentum.lerp_(grad, 0.01)

    return step


def workloads(mesh: DeviceMesh) -> Iterator[Workload]:
    yield "op/chain", lambda: op_chain(mesh), 30, 100
    if mesh.size() == 1:
        yield "op/chain_plain", lambda: op_chain(None), 200, 100
        for name in ("embedding_eltwise_layernorm", "fc_elementwise_layernorm", "transpose_flatten_concat"):
            yield f"fused/{name}", partial(fused, name), 15, 1
        yield "optimizer/own_lion", own_lion, 15, 1
    else:
        moves = {
            "s0_r": (Shard(0), Replicate()),
            "s0_s1": (Shard(0), Shard(1)),
            "p_r": (Partial(), Replicate()),
            "p_s0": (Partial(), Shard(0)),
        }
        for move, (source, target) in moves.items():
            for label, side in (("1k", 16), ("1m", 512), ("16m", 2048)):
                yield f"reshard/{move}/{label}", partial(reshard, mesh, source, target, side), 21, 1
    for size in MODELS:
        for layout in ("single", "bf16_eager", "bf16_compiled") if mesh.size() == 1 else ("dp", "fsdp", "tp", "pp"):
            yield f"gpt/{size}/{layout}", partial(gpt, size, layout, mesh), timed_steps(size), 1


def median_seconds(step: Step, repeats: int, on_gpu: bool) -> float:
    """Median over repeats, after two warm-ups, of the slowest rank's time."""
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    times = torch.zeros(repeats + 2, dtype=torch.float64)
    for i in range(len(times)):
        dist.barrier()
        finish()
        start = time.perf_counter()
        step()
        finish()
        times[i] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return statistics.median(times[2:].tolist())


def gpu_gpt(dtype: torch.dtype, compiled: bool) -> Step:
    """With float32 weights. TF32 stays off, as it is in meshgrad."""
    layers, heads, width, vocab, batch, length = GPU_MODEL
    # A careful user pads the vocabulary, which keeps the head's products aligned.
    padded = -(-vocab // 128) * 128
    embed, head = Embed(padded, length, width), nn.Linear(width, padded, bias=False)
    for table in (embed.token, embed.position):
        nn.init.normal_(table.weight, std=0.02)
    head.weight = embed.token.weight
    model = nn.Sequential(embed, *(Block(heads, width) for _ in range(layers)), nn.LayerNorm(width), head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids, targets = torch.randint(vocab, (2, batch, length))

    def eager_loss() -> torch.Tensor:
        with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
            return lm_loss(model(ids), targets)

    loss = torch.compile(eager_loss) if compiled else eager_loss

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gpu_workloads(mesh: DeviceMesh) -> Iterator[Workload]:
    yield from (workload for workload in workloads(mesh) if not workload[0].startswith("gpt/"))
    if mesh.size() == 1:
        yield "gpt/124m/float32", partial(gpu_gpt, torch.float32, False), 5, 1
        yield "gpt/124m/bfloat16", partial(gpu_gpt, torch.bfloat16, False), 5, 1
        yield "compiled/gpt/124m/bfloat16", partial(gpu_gpt, torch.bfloat16, True), 5, 1


def main() -> None:
    on_gpu = "--device=cuda" in sys.argv
    prefixes = tuple(argument for argument in sys.argv[1:] if argument != "--device=cuda")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpu else "gloo", **alone)
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))
    if on_gpu:
        torch.set_default_device("cuda")
    for name, build, repeats, units in (gpu_workloads if on_gpu else workloads)(mesh):
        if name.startswith(prefixes or ""):
            seconds = median_seconds(build(), repeats, on_gpu) / units
            if dist.get_rank() == 0:
                print(json.dumps({"name": name, "ranks": mesh.size(), "seconds": seconds}), flush=True)
    # Tearing down Gloo's group sometimes hangs after FSDP.
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main()
