"""GPTQ beside llm-compressor, whole process against whole process."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks import harness
from shardwright.runtime import devices
from tests.support import oracle

SAMPLES, LENGTH, SCORED = 32, 512, 40
SCHEMES = {"W4A16": (64, ("gptq", "gptaq", "awq+gptaq")), "NVFP4A16": (16, ("gptq",))}  # groups, and our methods
PEER = "peer"


def windows(model: str, text: str, count: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(text[:200_000], return_tensors="pt", verbose=False).input_ids[0]
    return ids[: count * LENGTH].view(count, 1, LENGTH)


@torch.no_grad()
def scores(folders: dict[Any, Path | str], scored: torch.Tensor) -> dict[Any, tuple[float, float]]:
    """Perplexity, and KL from the first, by plain transformers in float32."""
    device = devices.device_type(None)
    models = {name: oracle.load_decoded(folder).to(device) for name, folder in folders.items()}
    sums = {name: torch.zeros(2) for name in folders}
    for window in scored.to(device):
        p = None
        for name, model in models.items():
            q = model(window).logits[0, :-1].log_softmax(-1)
            p = q if p is None else p
            sums[name] += torch.stack(
                [-q.gather(1, window[0, 1:, None]).mean(), (p.exp() * (p - q)).sum(1).mean()]
            ).cpu()
    return {name: (math.exp(loss / len(scored)), float(kl) / len(scored)) for name, (loss, kl) in sums.items()}


def texts(bench: harness.Bench) -> Path:
    if bench.text is None:
        raise SystemExit("this benchmark needs --text, a folder with WikiText-2's wiki.valid.raw and wiki.test.raw")
    return bench.text


def compute_type() -> str:
    return devices.dtype_name(devices.fast_dtype(torch.device(devices.device_type(None))))


def ours(model: str, text: Path, out: Path, scheme: str, method: str, ranks: int = 2, dtype: str = "") -> list[object]:
    options = "--data", text, "--samples", SAMPLES, "--length", LENGTH, "--no-shuffle"
    options += "--dtype", dtype or compute_type()
    options += "--scheme", scheme, "--group-size", SCHEMES[scheme][0], "--method", method, "--ranks", ranks
    return harness.ours("quantize", model, *options, "--overwrite", "--out", out)


def theirs(
    model: str, text: Path, out: Path, scheme: str, method: str, ranks: int = 2, dtype: str = ""
) -> list[object]:
    arguments = model, text, SAMPLES, LENGTH, out, dtype or compute_type(), scheme, method
    python = harness.peer_python("llmcompressor")[0]
    return harness.torchrun(ranks, harness.PEERS / "llm_compressor.py", *arguments, python=python)


def section(bench: harness.Bench) -> str:
    text, model, dtype = texts(bench) / "wiki.valid.raw", harness.downloaded(harness.SMOL), compute_type()
    version = harness.peer_python("llmcompressor")[1]
    folders = {
        (scheme, way): bench.folder / f"{scheme}-{way}" for scheme in SCHEMES for way in (PEER, *SCHEMES[scheme][1])
    }
    one, two, commands = ("W4A16", "alone"), ("W4A16", "gptq"), {}
    for key, out in folders.items():
        commands[key] = theirs(model, text, out, key[0], "gptq") if key[1] == PEER else ours(model, text, out, *key)
        if key == two:  # next to it in time
            commands[one] = ours(model, text, bench.folder / "alone", *two, 1)
    runs = dict(zip(commands, harness.in_turns(bench, *commands.values(), interval=0.5), strict=True))
    scored = windows(model, text.with_name("wiki.test.raw").read_text(), SCORED)
    quality = scores({"unquantized": model} | folders, scored)
    seconds, peaks = (
        {key: [getattr(run, field) for run in found] for key, found in runs.items()} for field in ("seconds", "peak")
    )
    rows = []
    for key in folders:
        (perplexity, kl), peer = quality[key], (key[0], PEER)
        rows.append([key[0], f"llm-compressor {version}" if key == peer else f"`{key[1]}`", f"{perplexity:.2f}"])
        rows[-1] += [f"{kl:.3f}", f"{kl / quality[peer][1]:.2f}", harness.spread(seconds[key], ".0f")]
        rows[-1] += [harness.ratios(seconds[peer], seconds[key]), harness.spread([x / 1e9 for x in peaks[key]], ".2f")]
    header = ["scheme", "method", "perplexity", "KL", "KL relative to the peer", "seconds", "speed-up", "GB"]
    inner = [[run.report["seconds"] for run in runs[key]] for key in (one, two)]
    return f"""SmolLM2-135M-Instruct is quantized on two ranks with one thread each, computing in {dtype}, with our allocator settings. It is calibrated on the first
{SAMPLES} windows of {LENGTH} tokens of WikiText-2's validation text. W4A16 has a group size of 64. The peer, llm-compressor, runs GPTQ with `imatrix_mse`, its best observer.

Plain transformers scores each result on the first {SCORED} windows of the test text, where the original model's perplexity is {quality["unquantized"][0]:.2f}. KL is the divergence from the original model.
The time is that of the whole command, including tokenization, in {bench.repeats} turns. Memory is the peak of the proportional set size (PSS), summed over the command's processes.

{harness.table(header, rows)}

Going from one rank to two makes `gptq` {harness.ratios(seconds[one], seconds[two])} times as fast. Without the time to start Python and import torch, it is
{harness.ratios(*inner)} times as fast."""
