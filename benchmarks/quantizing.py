"""GPTQ beside llm-compressor, whole process against whole process."""

import math
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from shardwright.runtime import devices

SAMPLES, LENGTH, SCORED = 32, 512, 40


@torch.no_grad()
def scores(original: str, folders: dict[str, Path | str], text: Path) -> dict[str, tuple[float, float]]:
    """Perplexity and KL, by plain transformers in float32."""
    device = devices.device_type(None)
    ids = AutoTokenizer.from_pretrained(original)(text.read_text()[:200_000], return_tensors="pt").input_ids[0]
    models = {
        name: AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32).to(device) for name, f in folders.items()
    }
    sums = {name: torch.zeros(2) for name in folders}
    for window in ids[: SCORED * LENGTH].view(SCORED, 1, LENGTH).to(device):
        p = None
        for name, model in models.items():
            q = model(window).logits[0, :-1].log_softmax(-1)
            p = q if p is None else p
            sums[name] += torch.stack(
                [-q.gather(1, window[0, 1:, None]).mean(), (p.exp() * (p - q)).sum(1).mean()]
            ).cpu()
    return {name: (math.exp(loss / SCORED), float(kl) / SCORED) for name, (loss, kl) in sums.items()}


def section(bench: harness.Bench) -> str:
    if bench.text is None:
        raise SystemExit(
            "the quantizing benchmark needs --text, a folder with WikiText-2's wiki.valid.raw and wiki.test.raw"
        )
    python, version = harness.peer_python("llmcompressor")
    model, text = (
        snapshot_download(harness.SMOL, ignore_patterns=["onnx/*", "runs/*", "*.bin"]),
        bench.text / "wiki.valid.raw",
    )
    dtype = devices.dtype_name(devices.fast_dtype(torch.device(devices.device_type(None))))

    def ours(method: str, ranks: int = 2) -> list[object]:
        options = [
            "--data",
            text,
            "--samples",
            SAMPLES,
            "--length",
            LENGTH,
            "--no-shuffle",
            "--group-size",
            64,
            "--dtype",
            dtype,
        ]
        return harness.ours(
            "quantize",
            model,
            *options,
            "--method",
            method,
            "--ranks",
            ranks,
            "--overwrite",
            "--out",
            bench.folder / method,
        )

    def theirs(observer: str) -> list[object]:
        arguments = model, text, SAMPLES, LENGTH, bench.folder / observer, dtype, observer
        return harness.torchrun(2, harness.PEERS / "llm_compressor.py", *arguments, python=python)

    default, peer = f"llm-compressor {version}", "the same with `imatrix_mse`: the peer"
    commands = {
        "alone": ours("gptq", 1),
        default: theirs("default"),
        peer: theirs("imatrix_mse"),
        "`gptq`": ours("gptq"),
        "`gptaq`": ours("gptaq"),
    }
    runs: dict[str, list[harness.Run]] = {name: [] for name in commands}
    for turn in range(bench.repeats):
        for index, (name, command) in enumerate(commands.items()):
            runs[name].append(
                harness.run(command, OMP_NUM_THREADS="1", SHARDWRIGHT_CACHE=str(bench.folder / f"{turn}-{index}"))
            )
    harness.run(ours("rtn"))
    folders = {"unquantized": model, "`rtn`": bench.folder / "rtn"}
    folders |= {default: bench.folder / "default", peer: bench.folder / "imatrix_mse"}
    quality = scores(
        model, folders | {f"`{m}`": bench.folder / m for m in ("gptq", "gptaq")}, bench.text / "wiki.test.raw"
    )
    seconds, peaks = (
        {name: [getattr(run, field) for run in found] for name, found in runs.items()} for field in ("seconds", "peak")
    )
    rows = []
    for name, (perplexity, kl) in quality.items():
        timed = [""] * 4
        if name in runs:
            timed = [harness.spread(seconds[name], ".0f"), harness.ratios(seconds[peer], seconds[name])]
            timed += [
                harness.spread([peak / 1e9 for peak in peaks[name]], ".2f"),
                harness.ratios(peaks[name], peaks[peer]),
            ]
        rows.append([name, f"{perplexity:.2f}", f"{kl:.3f}", f"{kl / quality[peer][1]:.2f}", *timed])
    header = ["method", "perplexity", "KL", "ratio to the peer", "seconds", "speed-up", "GB", "ratio to the peer"]
    inner = [[run.report["seconds"] for run in runs[name]] for name in ("alone", "`gptq`")]
    return f"""SmolLM2-135M-Instruct to W4A16 in groups of 64, on two ranks of one thread that compute in {dtype}, calibrated on the first
{SAMPLES} windows of {LENGTH} tokens of WikiText-2's validation text. Plain transformers scores each result on the first {SCORED} windows of
its test text. Time is the whole command's, tokenizing included; memory is the peak of its processes' summed PSS.

{harness.table(header, rows)}

From one rank to two, `gptq` becomes {harness.ratios(seconds["alone"], seconds["`gptq`"])} times as fast; {harness.ratios(*inner)} times without
starting Python and importing torch."""
