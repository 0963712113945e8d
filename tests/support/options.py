"""The jobs that have no call of their own in `sw`, with their flags as keywords."""

from pathlib import Path

from shardwright.config.data import InMemory, Selection
from shardwright.config.inference import EvalOptions, GenerateOptions
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.train import ExportOptions
from shardwright.jobs import evaluate as evaluating
from shardwright.jobs import export as exporting
from shardwright.jobs.generate import run as generating
from shardwright.jobs.quantize.recipe import resolve


def export(checkpoint, out, **options):
    return exporting.export(ExportOptions(checkpoint=checkpoint, out=out, **options))


def evaluate(model, data, **options):
    return evaluating.evaluate(EvalOptions(model=model, data=data, **options))


def generate(model, write=None, layout="fsdp", **options):
    return generating.generate(GenerateOptions(model=model, layout=layout, **options), write=write)


def recipe_of(**options):
    return resolve(QuantizeOptions(model="model", data="random", out="out", **options))


def selected(data):
    """One file, or rows in memory."""
    return Selection([str(data) if isinstance(data, str | Path) else InMemory(data)])
