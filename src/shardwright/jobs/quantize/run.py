"""A quantization, from its refusals to the saved model. Ranks divide the samples, and then each solve's rows."""

import math
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.config.quantize import QuantizeOptions
from shardwright.config.recipe import Recipe
from shardwright.data.source import name_of
from shardwright.errors import ShardwrightError, some
from shardwright.families.vision.images import images_of
from shardwright.formats.activations import Rounder
from shardwright.formats.matrices import Quantized
from shardwright.jobs.quantize import CALL, assessment, budget, compressed, output, samples, sensitivity, solver
from shardwright.jobs.quantize.block import Block
from shardwright.jobs.quantize.images import with_features
from shardwright.jobs.quantize.matrix import Matrices
from shardwright.jobs.quantize.moments import TWINNED
from shardwright.jobs.quantize.original import Original, WeightReader, default_dtype, live_blueprint
from shardwright.jobs.quantize.output import Rules
from shardwright.jobs.quantize.passes import Flow
from shardwright.jobs.quantize.recipe import resolve
from shardwright.jobs.quantize.report import LayerLoss, LayerReport, Report
from shardwright.jobs.quantize.stack import Stack
from shardwright.jobs.quantize.targets import Targets, choose, stored
from shardwright.models import activations
from shardwright.models.blueprint import Blueprint
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.store import OffloadStore
from shardwright.runtime.output import owning, verify_apart
from shardwright.runtime.progress import Progress, silent, size_text
from shardwright.weights import files, keys, pieces
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.scheme import Scheme

WORST_LAYERS = 10
Documents = list[np.ndarray]
Results = dict[str, list[Quantized]]


@torch.no_grad()
def quantize(settings: QuantizeOptions, progress: Progress = silent) -> Report:
    """Quantizes a hub id, a folder or a model in memory, one block at a time, and saves it. All ranks call it."""
    began, device, out = time.perf_counter(), job.join().device, paths.given(settings.out)
    recipe, model, tokenizer = resolve(settings), settings.model, settings.tokenizer
    verify_apart(map(name_of, settings.data or ()), out)
    with ExitStack() as owned:
        claim, rules = owning(out, settings.overwrite), Rules(settings.overwrite)
        if resumes := control.from_first(CALL, lambda: output.verify(owned.enter_context(claim), settings)):
            rules = control.from_first(CALL, lambda: Rules.of_unfinished(out))
        compute = devices.parse_dtype(settings.dtype)
        if isinstance(model, torch.nn.Module):
            blueprint = control.together(CALL, lambda: live_blueprint(model))
        else:
            blueprint = replace(Blueprint.of(settings), as_first_released=not rules.as_published)
        blueprint = blueprint if tokenizer is None else replace(blueprint, own_tokenizer=tokenizer)
        original = control.together(CALL, lambda: Original(blueprint, compute or default_dtype(blueprint, device)))
        return _quantize(original, recipe, settings, progress, rules, resumes, began)


def _quantize(
    original: Original,
    asked: Recipe,
    settings: QuantizeOptions,
    progress: Progress,
    rules: Rules,
    resumes: bool,
    began: float,
) -> Report:
    blueprint, spec, device = original.blueprint, original.spec, job.join().device
    targets = choose(spec, asked, settings.ignore or (), rules.for_servers)
    stack, recipe = Stack(spec), targets.recipe
    if recipe.smoothing and stack.chain.sharing:
        raise ShardwrightError(f"{spec.family} cannot be smoothed, as its layers share tensors; use --method gptq")
    chosen, out = _samples(original, asked, settings, resumes), paths.given(settings.out)
    if len(set(control.gather(CALL, (chosen.digest, recipe, len(chosen.held_out)), patient=True))) > 1:
        raise ShardwrightError("the ranks were given different data or options; give each the whole data set")

    reader = WeightReader(original, unties=spec.embedding_name in targets.modules)
    identity: dict[str, Any] = {"weights": reader.fingerprint(), "samples": chosen.digest, "settings": asdict(recipe)}
    if asked.needs_samples and settings.own_count:  # a resume reads those samples, so what made them is compared
        identity["samples"] = [chosen.digest, settings.own_count, settings.length, settings.seed]
    folder = output.Output(out, len(spec.blocks), identity, rules)
    done, layers, losses = (
        control.from_first(CALL, partial(folder.finished, chosen.has_chats)) if resumes else (0, [], {})
    )
    stack.hollow_out()
    sizes = reader.bytes_by_type()
    main_dtype = next(kind for kind, _ in sizes.most_common() if kind.is_floating_point)
    table = _quantized_embedding(stack, reader, targets)
    widths = main_dtype.itemsize, original.dtype.itemsize
    start = partial(_start, original, stack, reader, targets, settings, chosen, widths, table)
    try:
        flows, trial, probe, store = start()
    except ShardwrightError:
        if settings.held_out is not None or not chosen.held_out:
            raise
        chosen.held_out = []  # nobody asked for them
        flows, trial, probe, store = start()
        log.info("the held-out samples do not fit in a rank's memory, so the report has no KL")
    if not resumes:
        control.from_first(CALL, lambda: folder.begin(chosen.own))

    def leave(index: int, block: Block) -> None:
        """The other ranks go on while the first writes."""
        if index >= done and job.rank() == 0:
            quantized = compressed.tensors(spec.model, targets, block.results, block.rounders)
            folder.add(index, stored(spec.model, block.unquantized()) | quantized, layers, losses)
        block.advance([*flows, trial] if stack.chain.sharing else flows)

    loops: solver.Loops = {}
    smoothed: list[str] = []
    progress(done, len(spec.blocks), "")
    for index, prefix in enumerate(spec.blocks):
        tensors = reader.read(name for name in reader.names if name.startswith(f"{prefix}."))
        block = Block(stack, targets, index, tensors, store)
        if index < done:
            block.restore(*_written(stack, targets, tensors, folder.file(index)))
        else:
            block.quantize(flows, trial, loops)
            layers += block.reports
            smoothed += block.smoothed
        losses |= block.losses(probe) if probe else {}
        last = index + 1 == len(spec.blocks)
        flows = [flow for flow in flows if not (last and flow.calibrates)]
        control.together(CALL, partial(leave, index, block))
        del block, tensors
        progress(max(done, index + 1), len(spec.blocks), "blocks")
    if rounded := [layer for layer in layers if layer.method == "rtn" and layer.note]:
        log.warning(f"rounded to nearest: {some((f'{layer.name} ({layer.note})' for layer in rounded), 3)}")
    if recipe.smoothing and done < len(spec.blocks):
        _say_what_was_smoothed(smoothed)
    layers += [LayerReport(name.removesuffix(".weight"), "rtn") for name in table]

    kinds = assessment.closeness(stack, reader, flows, chosen.held_out) if chosen.held_out else {}
    count = sum(one.tokens for one in kinds.values())
    carried = {} if blueprint.as_first_released else reader.checkpoint.unused
    after = control.from_first(CALL, lambda: folder.add_rest(_outside_blocks(stack, reader, targets, table), carried))
    # A loader would look for quantized weights in a tower's layers too, or a draft head's.
    whole = (key.removesuffix(".weight") for key, x in carried.items() if key.endswith(".weight") and len(x.shape) == 2)
    targets = replace(targets, ignore=list(dict.fromkeys([*targets.ignore, *whole])))
    report = Report(
        layers,
        time.perf_counter() - began,
        max(control.gather(CALL, usage.peak_bytes(device))),
        recipe.method,
        recipe.scheme,
        recipe.groups[0].group_size if recipe.groups else None,
        len(chosen.calibrating),
        sum(map(len, chosen.calibrating)),
        sizes.total() + sum(x.shape.numel() * x.dtype.itemsize for x in carried.values()),
        after,
        sum(one.kl * one.tokens for one in kinds.values()) / count if count else None,
        sum(one.top_token_agreement * one.tokens for one in kinds.values()) / count if count else None,
        kinds,
        [LayerLoss(*one) for one in sorted(losses.items(), key=lambda one: (-one[1], one[0]))[:WORST_LAYERS]],
        targets.loads_in_transformers,
        settings.out,
    )
    origin, tokenizer = blueprint.source.folder, blueprint.own_tokenizer
    figures: dict[str, float] = {"bytes before": report.bytes_before, "bytes after": after}
    if report.kl is not None and report.top_token_agreement is not None:
        figures |= {"KL from the original": report.kl, "top-token agreement": report.top_token_agreement}
    figures |= {f"KL on its {kind}": one.kl for kind, one in kinds.items() if samples.is_own(kind)}
    card = replace(blueprint.card().after("quantize", settings, "quantized"), figures=figures)
    control.from_first(CALL, lambda: folder.publish(spec.model, origin, main_dtype, targets, report, tokenizer, card))
    return report


def _samples(original: Original, recipe: Recipe, settings: QuantizeOptions, resumes: bool) -> samples.Chosen:
    chosen = samples.of_data(original.blueprint, settings, settings.samples if recipe.needs_samples else 0)
    wanted = 0
    if recipe.needs_samples:
        wanted = settings.own_count or samples.shortfall(chosen, original.blueprint, settings)
    if resumes and wanted:
        chosen.own = control.broadcast(CALL, lambda: output.own_samples(paths.given(settings.out)))
    samples.add_own(chosen, original, settings, 0 if resumes else wanted)
    return chosen


def _twinned(documents: Documents, recipe: Recipe) -> tuple[Documents, Documents]:
    """Those that also run through the original, to correct toward its outputs, and the rest."""
    count = math.ceil(len(documents) * (1 if recipe.uses("gptaq") else TWINNED * recipe.solves))
    order = np.random.default_rng(0).permutation(len(documents))
    return [documents[at] for at in sorted(order[:count])], [documents[at] for at in sorted(order[count:])]


def _by_length(documents: Documents) -> Documents:
    return sorted(documents, key=len, reverse=True)


def _share(documents: Documents) -> Documents:
    """The longest first, each to the rank that has the fewest tokens."""
    loads, mine = np.zeros(job.size()), []
    for ids in _by_length(documents):
        rank = int(loads.argmin())
        loads[rank] += len(ids)
        if rank == job.rank():
            mine.append(ids)
    return mine


def _start(
    original: Original,
    stack: Stack,
    reader: WeightReader,
    targets: Targets,
    settings: QuantizeOptions,
    chosen: samples.Chosen,
    sizes: tuple[int, int],
    table: Results,
) -> tuple[list[Flow], Flow, Flow | None, OffloadStore]:
    """Says what memory it will take, and embeds this rank's samples, a trial, and the probe of the layers' losses."""
    device, recipe = job.join().device, targets.recipe
    both = chosen.calibrating, [ids for _, ids in chosen.held_out]
    corrected, others = _twinned(both[0], recipe)
    shares = [_share(some) for some in (corrected, others, both[1])]
    longest = _by_length(corrected)[: math.ceil(len(corrected) * sensitivity.SHARE)]  # which are dealt first
    few, at_once = len(_share(longest)), partial(budget.tokens_at_once, device)
    sensing = stack.batched(shares[0][:few], at_once(True))
    twinned = sensing + stack.batched(shares[0][few:], at_once(True))
    alone, scored = stack.batched(shares[1], at_once(False)), stack.batched(shares[2], at_once(True))
    calibrating, counts = twinned + alone, [sum(map(len, some)) for some in shares]
    largest = max([0, *(2 * one.tokens for one in twinned + scored), *(one.tokens for one in alone)])
    tokens = budget.Tokens(counts[0] + counts[1], counts[0], counts[2], largest)
    plan = control.together(CALL, lambda: budget.make(stack, targets, settings, sizes, tokens, device, job.size()))
    places = {"device": "on the device", "cpu": "in host memory", "disk": "on disk"}
    log.info(
        f"quantizing {len(targets.modules)} layers to {recipe.scheme} by {recipe.method}"
        + (f" on {sum(map(len, both[0])):,} tokens, which wait {places[plan.place]}" if both[0] else "")
        + f"; a rank's tensors will take about {size_text(max(control.gather(CALL, plan.peak)))}"
    )
    store, every = control.together(CALL, partial(OffloadStore, plan.place)), calibrating + scored
    if first := next((image for ids in both[0] + both[1] for image in images_of(ids)), None):
        every = with_features(original, reader.checkpoint, first, every, store)
    weights = stack.slots(reader.read(sorted(stack.chain.before))) if any(both) else {}
    quantized = weights | stack.slots({name: one.dequantized(torch.float32) for name, (one,) in table.items()})

    def original_flow(documents: Documents) -> Flow:
        (few,) = stack.batched(documents, sum(map(len, documents)))
        return Flow(few, store.put(stack.embed(few, weights)), None, calls=(stack.record(few, weights, store), None))

    def embed() -> tuple[list[Flow], Flow, Flow | None, OffloadStore]:
        flows, room = [], plan.paused
        for index, one in enumerate(every):
            kept, calibrates = store.put(stack.embed(one, quantized)), index < len(calibrating)
            twin = None
            if index < len(twinned) or not calibrates:
                twin = store.put(stack.embed(one, weights)) if table else kept
            room -= one.tokens * (2 if twin else 1)
            calls = stack.record(one, quantized, store), stack.record(one, weights, store) if twin else None
            flows.append(Flow(one, kept, twin, calibrates, room >= 0, calls, index < len(sensing)))
        probed = assessment.probed(chosen.held_out)
        return flows, original_flow([np.arange(4)]), original_flow(probed) if probed else None, store

    return control.together(CALL, embed)


def _quantized_embedding(stack: Stack, reader: WeightReader, targets: Targets) -> Results:
    if (group := targets.groups.get(stack.spec.embedding_name)) is None:
        return {}
    name = f"{stack.spec.embedding_name}.weight"
    ((result, _),) = Matrices(reader.read([name]), False, group, reader.dtypes[name], collectives.everyone()).solve({})
    return {name: [result]}


def _say_what_was_smoothed(producers: list[str]) -> None:
    if kinds := dict.fromkeys(name.rpartition(".")[2] for name in producers):
        log.info(f"scales were moved out of {len(producers)} layers: {', '.join(kinds)}")
    else:
        log.warning("nothing was smoothed: no layer's scales can be moved exactly, or the mappings name none that can")


def _written(
    stack: Stack, targets: Targets, tensors: dict[str, Tensor], file: Path
) -> tuple[dict[str, Tensor], dict[str, Rounder]]:
    """A finished block's parameters, and the scales of its activations, from rank 0's file."""
    model = stack.spec.model
    found = {
        name: torch.empty_like(like, memory_format=torch.contiguous_format)
        for name, like in model.named_parameters()
        if name in tensors
    }
    scheme = Scheme(compressed.config(targets))
    match = control.together(
        CALL, lambda: keys.Match() if job.rank() else matching.match(model, files.open_tensors([file]), scheme)
    )
    pieces.fill_from_first(CALL, [Piece.whole(*item) for item in found.items()], match.tensors)
    modules = {name.rpartition(".")[0] for name in found if name.endswith(".weight")}
    wanted = {
        f"{name}.input": group.inputs for name, group in targets.groups.items() if name in modules and group.inputs
    }
    for name in targets.attentions:
        if targets.recipe.kv_cache and any(module.startswith(f"{name}.") for module in modules):
            wanted |= dict.fromkeys((f"{name}.k", f"{name}.v"), targets.recipe.kv_cache)
    return found, activations.rounders(CALL, wanted, match.activations)


def _outside_blocks(stack: Stack, reader: WeightReader, targets: Targets, table: Results) -> dict[str, Tensor]:
    inside, model = tuple(f"{name}." for name in stack.spec.blocks), stack.spec.model
    names = (name for name in reader.names if not name.startswith(inside) and name not in table)
    plain = {name: files.read(reader.checkpoint.tensors[name]).to(reader.dtypes[name]) for name in names}
    return stored(model, plain) | compressed.tensors(model, targets, table, {})
