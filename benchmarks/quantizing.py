"""The default method beside llm-compressor's GPTQ, whole process against whole process, on three models."""

import json
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import harness
from shardwright.kernels import matmul
from shardwright.runtime import devices
from tests.support import oracle

SAMPLES, LENGTH, SCORED, GROUP = 32, 512, 6, 64
PYTHIA = "EleutherAI/pythia-70m"
MODELS = (harness.SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", PYTHIA)
KINDS = ("WikiText", "a novel", "chats")
BROKEN = 1  # a KL far above that of plain rounding


def texts(bench: harness.Bench) -> Path:
    if bench.text is None:
        raise SystemExit("this benchmark needs --text, a folder with WikiText-2's wiki.valid.raw and wiki.test.raw")
    return bench.text


def short(model: str) -> str:
    return model.rpartition("/")[2]


def chats(data: Path, rows: slice) -> str:
    every = (json.loads(line) for line in (data / "oasst1_val.jsonl").read_text().split("\n") if line)
    english = [row["messages"] for row in every if row.get("lang", "en") == "en"]
    return "".join(AutoTokenizer.from_pretrained(harness.SMOL).apply_chat_template(english[rows], tokenize=False))


def windows(model: str, text: str, count: int) -> torch.Tensor:
    """They are spread evenly over the text."""
    ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False).input_ids[0]
    every = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    return every[:: len(every) // count][:count]


def samples(bench: harness.Bench, model: str, count: int = SAMPLES, with_chats: bool = True) -> Path:
    """A file of calibration windows, half of WikiText and half of chats. None of them is scored."""
    data, file = texts(bench), bench.folder / f"{short(model)}-{count}-{with_chats}.jsonl"
    sources = [(data / "wiki.valid.raw").read_text(), chats(data, slice(100, None))][: 1 + with_chats]
    rows = torch.stack([windows(model, text, count // len(sources)) for text in sources], 1).flatten(0, 1)
    file.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows.tolist()))
    return file


def _log_probabilities(folder: Path | str, rows: torch.Tensor) -> torch.Tensor:
    model = oracle.load_decoded(folder).to(device := devices.device_type(None))
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        layer.forward = lambda x, layer=layer: matmul.product(x, layer.weight.T, layer.bias)  # twice as fast on AMD
    with torch.no_grad():
        return torch.stack([model(ids[None].to(device)).logits[0, :-1].log_softmax(-1).cpu() for ids in rows])


@lru_cache(1)
def _reference(data: Path, model: str) -> tuple[torch.Tensor, torch.Tensor]:
    novel = (data / "moby_dick.txt").read_text()[100_000:600_000]
    held_out = (data / "wiki.test.raw").read_text()[:500_000], novel, chats(data, slice(100))
    rows = torch.cat([windows(model, text, SCORED) for text in held_out])
    return rows, _log_probabilities(harness.downloaded(model), rows)


def divergences(data: Path, model: str, folder: Path) -> list[float]:
    """The KL from the original on each kind of text, by transformers in float32."""
    rows, expected = _reference(data, model)
    pairs = zip(expected, _log_probabilities(folder, rows), strict=True)
    each = torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs])
    found = each.view(len(KINDS), -1).mean(1).tolist()
    if not all(kl <= BROKEN for kl in found):
        raise SystemExit(f"the model saved in {folder} is broken: its KL on the three texts is {found}")
    return found


def cells(found: list[float], peers: list[float]) -> list[str]:
    return [f"{ours:.3f} ({ours / theirs:.2f})" for ours, theirs in zip(found, peers, strict=True)]


def compute_type(model: str = harness.SMOL) -> str:
    """Pythia is stored in float16, and the peer would save it rounded to the type that it computes in."""
    fast = devices.fast_dtype(torch.device(devices.device_type(None)))
    return "float32" if "pythia" in model else devices.dtype_name(fast)


def ours(model: str, rows: Path | None, out: Path, **more: object) -> list[object]:
    options = {"samples": SAMPLES, "length": LENGTH, "dtype": compute_type(model), "group_size": GROUP, "held_out": 0}
    options |= {"ranks": 2, "out": out} | ({"data": rows} if rows else {}) | more
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    return harness.ours("quantize", harness.downloaded(model), *flags, "--overwrite")


def theirs(model: str, rows: Path, out: Path, method: str, ranks: int = 2) -> list[object]:
    arguments = harness.downloaded(model), rows, out, compute_type(model), "W4A16", method
    python = harness.peer_python("llmcompressor", "gguf", "sentencepiece")[0]
    return harness.torchrun(ranks, harness.PEERS / "llm_compressor.py", *arguments, python=python)


def section(bench: harness.Bench) -> str:
    rows, scaling = [], ""
    for model in MODELS:
        given = samples(bench, model)
        peer, own = (bench.folder / f"{short(model)}-{name}" for name in ("peer", "gptq"))
        commands = [theirs(model, given, peer, "gptq"), ours(model, given, own)]
        if model == harness.SMOL:
            commands.append(ours(model, given, bench.folder / "alone", ranks=1))
        runs = harness.in_turns(bench, *commands, interval=0.5)
        seconds = [[run.seconds for run in some] for some in runs]
        kls = [divergences(texts(bench), model, folder) for folder in (peer, own)]
        for at, name in enumerate(("llm-compressor", "ours")):
            rows.append([short(model), name, *cells(kls[at], kls[0]), harness.spread(seconds[at], ".0f")])
            rows[-1] += [harness.ratios(seconds[0], seconds[at]), f"{max(run.peak for run in runs[at]) / 1e9:.2f}"]
        peaks = (max(run.peak for run in runs[at]) for at in (1, 0))
        worst = max(own / theirs for theirs, own in zip(*kls, strict=True))
        bench.headline(
            f"GPTQ of {short(model)}, to at most {worst:.2f} of the KL", "llm-compressor", *seconds[:2], *peaks
        )
        if runs[2:]:
            inner = harness.ratios(*([run.report["seconds"] for run in runs[at]] for at in (2, 1)))
            scaling = f"{harness.ratios(seconds[2], seconds[1])} times as fast as one, or {inner} times"
    turns = f"{bench.repeats} turn{'s' * (bench.repeats > 1)}"
    return f"""Each model is quantized to W4A16 in groups of {GROUP}, on two ranks with one thread each. Ours is the default method, with `--held-out 0`, since the peer makes no report. The peer is the GPTQ
of llm-compressor {harness.peer_python("llmcompressor")[1]} with `imatrix_mse`, its best observer, and with {harness.SETTINGS}. The observer searches a grid of 20 ranges, and stops after 5 that are no better: on Pythia its default search of 200
takes twice as long, for no less error. Both compute SmolLM2 in {compute_type()} and Pythia in float32.
Both get the same {SAMPLES} windows of {LENGTH} tokens: half from WikiText-2's validation text, and half from OpenAssistant's English chats in SmolLM2's chat template.

The table has the KL divergence from the original, by transformers in float32, and in brackets its ratio to the peer's. It is measured on {SCORED} windows each of WikiText-2's test text, *Moby-Dick*, and other
chats. The time is that of the whole command, in {turns}. Memory is the peak of the proportional set size (PSS), summed over the command's processes.

{harness.table(["model", "tool", *KINDS, "seconds", "speed-up", "GB"], rows)}

On {short(harness.SMOL)}, two ranks are {scaling} without the time to start Python and import torch."""
