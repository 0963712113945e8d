"""Writes the sweep's results as docs/families.md, and reads them back."""

import re
from collections import Counter
from pathlib import Path

import torch
import transformers

from shardwright.config.layout import AXES

PAGE = Path("docs/families.md")
COLUMNS = (*AXES, "sample", "classifier", "quantize", "save")
WITH_IMAGES = "+images"  # after the name of a class
POPULAR = {
    "Llama 2 and 3, SmolLM2": "llama",
    "Llama 4": "Llama4ForConditionalGeneration",
    "Qwen2.5": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3 MoE": "qwen3_moe",
    "Qwen3-Next": "qwen3_next",
    "Qwen3-VL": "Qwen3VLForConditionalGeneration",
    "Qwen3.5": "Qwen3_5ForConditionalGeneration",
    "Qwen3.5 MoE": "Qwen3_5MoeForConditionalGeneration",
    "Gemma 3": "Gemma3ForConditionalGeneration",
    "Gemma 4": "Gemma4ForConditionalGeneration",
    "gpt-oss": "gpt_oss",
    "DeepSeek-V3 and R1": "deepseek_v3",
    "GLM-4.5": "glm4_moe",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Phi-4": "phi3",
    "OLMo 3": "olmo3",
    "Granite 4": "granitemoehybrid",
    "Nemotron-H": "nemotron_h",
    "LFM2": "lfm2",
}
TEXT = """# Model families

This page lists which transformers architectures give the same results as plain transformers under each kind of
parallelism. To check your own model and layout on random tokens, run:

```sh
shardwright check HuggingFaceTB/SmolLM2-135M-Instruct --layout ring=2 --length 64 --mode correctness
```

The columns are the axes of a [layout](layouts.md): data parallel (`ddp`, `fsdp`), context parallel (`ulysses`,
`ring`), tensor parallel (`tp`, `tpsp`, `odysseus`), pipeline parallel (`pp`) and expert parallel (`ep`). The last four
are for sampling, classifiers, quantizing and saving. This table counts the families that match. *Gathered* means that
some layers run on the whole sequence on every rank. *Slowly* means that [sampling](sampling.md) uses the
model's own `generate`.

{totals}

These are the popular models. [Method](#method) explains the cells. *Refused* means that you get an error, and the
number in brackets is [its reason](#refusals).

{popular}

## Method

`python -m scripts.sweep` writes this page. It ran with transformers {transformers} and torch {torch} on two CPU ranks.
Each family is built as a tiny model with random weights and short sliding windows. It has every kind of layer that the
family's published models have, and sizes that differ in those models also differ in it. It is run on a padded batch
and on a packed batch.

- *Equal*: in float32, the loss, the logits and every gradient are within 1e-4 (relative) of plain transformers.
  - Under *sample*, `sw.generate` runs under `fsdp`, with short pages and chunks. Each sampled token has the
    log-probability of plain transformers' whole forward, and each greedy token is that forward's likeliest. XLM and
    XLNet generate by other logits than they train on, so only their greedy tokens are compared.
  - Under *classifier*, the family's [sequence classifier](classifiers.md) is equal on a packed batch under each axis
    that its language model takes. Those of BERT's kin score a document's first token, and are refused.
  - Under *quantize*, it means that plain transformers loads all of the quantized model, and measures the KL divergence
    that we report. *Dequantized* means that transformers [cannot read its experts](quantizing.md#models), so it
    was given our dequantized copy.
  - Under *save*, the model is trained for a step, and saved in full, as a LoRA adapter and merged. Each must give the
    trained model's logits in plain transformers or peft.
- *Within its noise*: the random model amplifies rounding errors beyond 1e-4. It passes
  [`check`](check.md#tolerances), whose tolerance is measured from the model's own rounding.
- *But for peft*: all is equal, except that peft cannot fully reload this family's adapters, even those that it saved.
- *Gathered*: some layers cannot be split along the sequence, and [run on all of it](layouts.md#hybrid-models) on
  every rank.
- *Untested*: plain transformers cannot reload the tiny model, or rounding alone changes its logits too much to compare.
- A dash under *ep*: the family has no experts. Under *classifier*: transformers has no such class for it.

Whether a layout is refused is decided by [a small test run of your own config](design.md#probes), and not by a list of
families. So your model's result can differ from these tables.

## Text models

{text}

## Vision-language models

[These classes](models.md#towers-and-draft-heads) are loaded from files, and run on text. To count as equal under
*save* and *quantize*, their vision and audio towers must also be saved unchanged, bit for bit.

{towers}

## With images

The same classes run on packed and padded rows of two [images](images.md), one and none, against plain transformers a
row at a time. The towers are trained, so their gradients are compared too; under *fsdp* they are also run frozen. Under
*sample*, the log-probabilities are those of transformers' `generate`, or where that differs from the model's whole
forward, as Qwen3-VL-MoE's does, the forward's.

{images}

## Refusals

These are the reasons that the errors give, in which "it" is the model.

{reasons}

## Untested

These families ran in plain transformers only after sizes that normally differ were made equal: {evened}.

The script could not get plain transformers to run a tiny model of these families:
{unbuilt}.
"""


def table(title, rows):
    lines = [[title, *COLUMNS], ["---"] * (len(COLUMNS) + 1), *([name, *cells] for name, cells in rows.items())]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def total(verdicts):
    found = Counter(verdicts)
    kinds, tried = {kind: found[f"equal, {kind}"] for kind in ("gathered", "slowly")}, found.total() - found["-"]
    notes = "".join(f" ({count} {kind})" for kind, count in kinds.items() if count)
    if not tried:
        return "-"
    return f"{found['equal'] + sum(kinds.values())}{notes}{f' of {tried}' if found['-'] else ''}"


def write(results, with_towers):
    built = {family: row for family, row in sorted(results.items()) if "build" not in row}
    reasons = {}

    def cell(verdict):
        if not verdict.startswith("refused"):
            return verdict.partition(":")[0]
        because = verdict.partition("because ")[2].rpartition("; ")[0] or verdict[9:].partition("; ")[0]
        number = reasons.setdefault(re.sub(r" \(.*\)", "", because), len(reasons) + 1)
        return f"refused ({number})"

    def cells(families):
        return {
            name: [cell(built[family][column]) for column in COLUMNS] for name, family in families if family in built
        }

    def is_implied(name):
        return name.endswith(WITH_IMAGES) and name.removesuffix(WITH_IMAGES) not in built

    popular = cells(POPULAR.items())
    images = cells((name, name) for name in built if name.endswith(WITH_IMAGES))
    names = [name for name in built if name not in images]
    text, towers = (cells((name, name) for name in names if (name in with_towers) == has) for has in (False, True))
    totals = {
        f"of {len(rows)} {kind}": map(total, zip(*rows.values(), strict=True))
        for kind, rows in (("text models", text), ("vision-language classes", towers), ("with images", images))
    }
    PAGE.write_text(
        TEXT.format(
            totals=table("equal", totals),
            popular=table("model", popular),
            transformers=transformers.__version__,
            torch=torch.__version__,
            text=table("family", text),
            towers=table("class", towers),
            images=table("class", images),
            reasons="\n".join(f"{number}. {reason}" for reason, number in reasons.items()),
            evened=", ".join(family for family, row in built.items() if row.get("sizes") == "equal") or "none",
            unbuilt=", ".join(sorted(name for name in results.keys() - built.keys() if not is_implied(name))),
        )
    )


def read(families):
    text = PAGE.read_text()
    reasons, lines = dict(re.findall(r"^(\d+)\. (.*)", text, re.MULTILINE)), text.splitlines()
    evened = lines[-4].partition(": ")[2].rstrip(".").split(", ")
    results = {family: {"build": "untested"} for family in lines[-1].rstrip(".").split(", ")}
    for family, *cells in (line.strip("| ").split(" | ") for line in lines if line.startswith("| ")):
        if family == "family":
            columns = cells
        elif family in families:
            cells = [re.sub(r" \((\d+)\)", lambda found: f": because {reasons[found[1]]}; see above", x) for x in cells]
            results[family] = dict(zip(columns, cells, strict=True), sizes="equal" if family in evened else "unequal")
    return results
