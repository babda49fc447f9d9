"""The gpt/ workloads' models: layers, heads, width, vocabulary, global batch, sequence length."""

MODELS = {
    "tiny": (4, 4, 64, 256, 8, 32),
    "small": (4, 4, 256, 256, 8, 128),
    "124m": (12, 12, 768, 50257, 4, 64),
    "long": (12, 12, 768, 50257, 2, 512),
}
GPU_MODEL = (12, 12, 768, 50257, 16, 1024)
# For hosts/. A step of the first is nearly all wire. In the second, compute and wire take about as long.
HOST_MODELS = {
    "13mb": (4, 4, 256, 256, 4, 32),
    "57mb": (8, 6, 384, 256, 8, 128),
    "wide": (4, 8, 512, 256, 4, 128),
}


def timed_steps(size: str) -> int:
    return 3 if size in ("124m", "long") else 9
