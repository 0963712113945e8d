"""Writes the sweep's results as docs/families.md, and reads them back."""

import re
from collections import Counter
from pathlib import Path

import torch
import transformers

from shardwright.config.layout import AXES

PAGE = Path("docs/families.md")
COLUMNS = (*AXES, "quantize", "save")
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

```sh
shardwright check HuggingFaceTB/SmolLM2-135M-Instruct --layout ring=2 --length 64 --mode correctness
```

That proves one model, on random tokens. This is how many families equal plain transformers under each layout,
and when quantized or saved:

{totals}

The popular ones, where a number in brackets is [the reason](#refusals):

{popular}

## Method

`python -m scripts.sweep` writes this page; it ran with transformers {transformers} and torch {torch} on two CPU ranks.
Each family is built tiny with random weights and short windows, with each kind of layer that its
published models have and with unequal sizes kept unequal, and is run on a padded and a packed batch.

- *Equal*: the loss, the logits and every gradient are within 1e-4 (relative) of plain transformers in float32.
  Under *quantize*, plain transformers loads the result whole, and finds the KL that we report. Under *save*,
  after a step a full save, a LoRA adapter and a merge each give the trained logits in plain transformers or peft.
- *Within its noise*: the random model amplifies rounding past that bound, and passes
  [`check`](check.md#tolerances), which measures this.
- *But for peft*: peft does not read its adapters back whole, even from its own save.
- *Gathered*: some layers [run on the whole sequence](layouts.md#hybrid-models) on every rank.
- *Untested*: plain transformers cannot reopen the tiny model, or rounding alone upsets its logits.
- A dash under *ep*: it has no experts.

A refusal comes from a [probe of your own config](design.md#probes), so it can differ from these tables.

## Text models

{text}

## Vision-language models

[These classes](models.md#towers-and-draft-heads) are loaded from files and run on text.
Their towers must also come out of *save* and *quantize* bit for bit.

{towers}

## Refusals

{reasons}

## Untested

These ran in plain transformers only with their unequal sizes made equal: {evened}.

The script could not get plain transformers to run a tiny model of these families:
{unbuilt}.
"""


def table(title, rows):
    lines = [[title, *COLUMNS], ["---"] * (len(COLUMNS) + 1), *([name, *cells] for name, cells in rows.items())]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def total(verdicts):
    found = Counter(verdicts)
    gathered, tried = found["equal, gathered"], found.total() - found["-"]
    notes = (f" ({gathered} gathered)" if gathered else "") + (f" of {tried}" if found["-"] else "")
    return f"{found['equal'] + gathered}{notes}"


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

    popular = cells(POPULAR.items())
    text, towers = (cells((name, name) for name in built if (name in with_towers) == has) for has in (False, True))
    totals = {
        f"of {len(rows)} {kind}": map(total, zip(*rows.values(), strict=True))
        for kind, rows in (("text models", text), ("vision-language classes", towers))
    }
    PAGE.write_text(
        TEXT.format(
            totals=table("equal", totals),
            popular=table("model", popular),
            transformers=transformers.__version__,
            torch=torch.__version__,
            text=table("family", text),
            towers=table("class", towers),
            reasons="\n".join(f"{number}. {reason}" for reason, number in reasons.items()),
            evened=", ".join(family for family, row in built.items() if row.get("sizes") == "equal") or "none",
            unbuilt=", ".join(sorted(set(results) - set(built))),
        )
    )


def read(families):
    text = PAGE.read_text()
    reasons, lines = dict(re.findall(r"^(\d+)\. (.*)", text, re.MULTILINE)), text.splitlines()
    evened = lines[-4].partition(": ")[2].rstrip(".").split(", ")
    results = {family: {"build": "untested"} for family in lines[-1].rstrip(".").split(", ")}
    for family, *cells in (line.strip("| ").split(" | ") for line in lines if line.startswith("| ")):
        if family in families:
            cells = [re.sub(r" \((\d+)\)", lambda found: f": because {reasons[found[1]]}; see above", x) for x in cells]
            results[family] = dict(zip(COLUMNS, cells, strict=True), sizes="equal" if family in evened else "unequal")
    return results
