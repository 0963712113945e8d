"""One block of Llama-3-8B's real size, quantized under a budget."""

import time

import psutil
import torch

import shardwright as sw
from benchmarks import harness
from shardwright.runtime.memory import usage
from tests.support.memory import tensor_peak

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SAMPLES, LENGTH, BUDGET = 4, 512, "4GB"


def measured(folder: str, out: str) -> tuple[int, int, float, int]:
    idle, began = psutil.Process().memory_info().rss, time.perf_counter()
    options = {"samples": SAMPLES, "length": LENGTH, "max_memory": BUDGET, "dtype": "bfloat16", "held_out": 0}
    tensors = tensor_peak(lambda: sw.quantize(folder, "random", out=out, **options))
    return tensors, usage.peak_bytes(torch.device("cpu")) - idle, time.perf_counter() - began, torch.get_num_threads()


def section(bench: harness.Bench) -> str:
    harness.random_model(bench.folder / "model", torch.bfloat16, **SIZES, num_hidden_layers=1, vocab_size=128256)
    folders = (str(bench.folder / name) for name in ("model", "out"))
    tensors, resident, seconds, threads = sw.launch(measured, *folders, ranks=1)
    return f"""This tests `--max-memory` at a realistic layer size. The model is a Llama with one transformer block of Llama-3-8B's size, and its full vocabulary, stored in bfloat16. One rank quantizes it
to W4A16 with `gptq`, computing in bfloat16, with {SAMPLES} samples of {LENGTH} tokens, `--held-out 0` and `--max-memory {BUDGET}`. The live tensors peak at {tensors / 1e9:.2f} GB, and the process at {resident / 1e9:.2f} GB above its idle
size. It takes {seconds:.0f} s on {threads} thread{"s" * (threads > 1)}."""
