"""Pins what programs may rely on. A release may add to tests/stored/surface.json, and never takes from it."""

import dataclasses
import inspect
import json
import re
import shlex
from pathlib import Path

from typer.main import get_command

import shardwright as sw
from shardwright.cli import autoshard
from shardwright.cli.main import app
from shardwright.jobs import evaluate, export, generate, preview
from shardwright.jobs.check import report as check
from shardwright.jobs.quantize import settings as quantize
from shardwright.jobs.train import run as train
from shardwright.models.foreign import Loaded
from shardwright.plan import choices

ROOT = Path(__file__).parents[1]
REPORTS = {
    "train": [train.Report],
    "data": [preview.Report, preview.Source, preview.Sample],
    "check": [check.Report, check.Result, check.Comparison, check.Departure, check.Timing],
    "quantize": [quantize.Report, quantize.LayerReport],
    "eval": [evaluate.Report],
    "generate": [generate.Report],
    "plan": [choices.Report, choices.Candidate],
    "autoshard": [autoshard.Report],
    "export": [export.Report],
    "load_checkpoint": [Loaded],
}


def arguments(call):
    parameters = inspect.signature(call).parameters.values()
    return " ".join(("*" if p.kind is p.KEYWORD_ONLY else "") + p.name for p in parameters)


def surface():
    calls = {name: getattr(sw, name) for name in sw.__all__ if name != "ShardwrightError"}
    calls |= {
        f"ShardingMap.{name}": getattr(sw.ShardingMap, name) for name in ("load", "save", "to_dict", "from_tp_plan")
    }
    commands = get_command(app).commands
    return {
        "calls": {name: arguments(call) for name, call in calls.items()},
        "flags": {
            name: " ".join(o for p in c.params for o in (*p.opts, *p.secondary_opts)) for name, c in commands.items()
        },
        "keys": {
            f"{name} {kind.__name__}": " ".join(f.name for f in dataclasses.fields(kind))
            for name, kinds in REPORTS.items()
            for kind in kinds
        },
    }


def test_the_public_calls_flags_and_keys_are_the_pinned_ones():
    assert surface() == json.loads((ROOT / "tests/stored/surface.json").read_text())


def test_the_docs_commands_have_real_flags_and_their_links_lead_somewhere():
    flags, count = surface()["flags"], 0
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for line in re.findall(r"^shardwright (\w.*)", text.replace("\\\n", ""), re.M):
            command, *words = shlex.split(line, comments=True)
            assert {word for word in words if word.startswith("--")} <= set(flags[command].split()), line
            count += 1
        for target in re.findall(r"]\(([^)#:]+)[)#]", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert count > 10
