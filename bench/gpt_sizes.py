"""The gpt/ workloads' models: layers, heads, width, vocabulary, global batch, sequence length."""

MODELS = {
    "tiny": (4, 4, 64, 256, 8, 32),
    "small": (4, 4, 256, 256, 8, 128),
    "124m": (12, 12, 768, 50257, 4, 64),
}
GPU_MODEL = (12, 12, 768, 50257, 16, 1024)
