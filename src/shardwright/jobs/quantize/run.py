"""A quantization, from its refusals to the saved model. Ranks divide the samples, and then each solve's rows."""

import hashlib
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardwright.config.declaration import ROWS
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.recipe import Recipe
from shardwright.data import corpus
from shardwright.data.source import name_of
from shardwright.errors import ShardwrightError, some
from shardwright.families import classifier
from shardwright.families.hooks import swapped
from shardwright.families.vision.images import content, images_of, like
from shardwright.formats.activations import Rounder
from shardwright.formats.matrices import Quantized
from shardwright.jobs import classifying
from shardwright.jobs.quantize import CALL, budget, compressed, output, solver
from shardwright.jobs.quantize.block import Block
from shardwright.jobs.quantize.images import with_features
from shardwright.jobs.quantize.matrix import Matrices
from shardwright.jobs.quantize.original import Original, WeightReader, live_blueprint
from shardwright.jobs.quantize.output import Rules
from shardwright.jobs.quantize.passes import Flow
from shardwright.jobs.quantize.recipe import resolve
from shardwright.jobs.quantize.report import LayerReport, Report
from shardwright.jobs.quantize.stack import Stack
from shardwright.jobs.quantize.targets import Targets, choose, stored
from shardwright.kernels import loss
from shardwright.models import activations
from shardwright.models.blueprint import Blueprint
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.store import OffloadStore
from shardwright.runtime.output import owning, verify_apart
from shardwright.runtime.progress import Progress, announced, silent, size_text
from shardwright.weights import files, keys, pieces
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.scheme import Scheme

DAY = date(2025, 1, 1)  # for a chat template that writes the date, so that any day gives the same model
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
        compute = devices.parse_dtype(settings.dtype) or devices.fast_dtype(device)
        if isinstance(model, torch.nn.Module):
            blueprint = control.together(CALL, lambda: live_blueprint(model))
        else:
            blueprint = replace(Blueprint.of(settings), as_first_released=not rules.as_published)
        blueprint = blueprint if tokenizer is None else replace(blueprint, own_tokenizer=tokenizer)
        original = control.together(CALL, lambda: Original(blueprint, compute))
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
    samples, held_out, chats = _samples(blueprint, asked, settings)
    digest = hashlib.sha256(repr([hashlib.sha256(content(ids)).digest() for ids in samples]).encode()).hexdigest()
    if len(set(control.gather(CALL, (digest, recipe, len(held_out)), patient=True))) > 1:
        raise ShardwrightError("the ranks were given different data or options; give each the whole data set")

    reader = WeightReader(original, unties=spec.embedding_name in targets.modules)
    identity = {"weights": reader.fingerprint(), "samples": digest, "settings": asdict(recipe)}
    folder = output.Output(paths.given(settings.out), len(spec.blocks), identity, rules)
    done, layers = control.from_first(CALL, lambda: folder.finished(chats)) if resumes else (0, [])
    stack.hollow_out()
    sizes = reader.bytes_by_type()
    main_dtype = next(kind for kind, _ in sizes.most_common() if kind.is_floating_point)
    table = _quantized_embedding(stack, reader, targets)
    widths = main_dtype.itemsize, original.dtype.itemsize
    flows, trial, store = _start(original, stack, reader, targets, settings, samples, held_out, widths, table)
    if not resumes:
        control.from_first(CALL, folder.begin)

    def leave(index: int, block: Block) -> None:
        """The other ranks go on while the first writes."""
        if index >= done and job.rank() == 0:
            quantized = compressed.tensors(spec.model, targets, block.results, block.rounders)
            folder.add(index, stored(spec.model, block.unquantized()) | quantized, layers)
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

    kl = _divergence(stack, reader, flows) if held_out else None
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
        len(samples),
        sum(map(len, samples)),
        sizes.total() + sum(x.shape.numel() * x.dtype.itemsize for x in carried.values()),
        after,
        kl,
        settings.out,
    )
    origin, tokenizer = blueprint.source.folder, blueprint.own_tokenizer
    figures = {"bytes before": report.bytes_before, "bytes after": after} | (
        {} if kl is None else {"KL from the original": kl}
    )
    card = replace(blueprint.card().after("quantize", settings, "quantized"), figures=figures)
    control.from_first(CALL, lambda: folder.publish(spec.model, origin, main_dtype, targets, report, tokenizer, card))
    return report


def _samples(blueprint: Blueprint, recipe: Recipe, settings: QuantizeOptions) -> tuple[Documents, Documents, bool]:
    """Those to calibrate on, those that are held out, and whether any is a chat. They depend on the seed alone."""
    wanted = settings.samples if recipe.needs_samples else 0
    if not wanted + settings.held_out:
        return [], [], False
    length, reading = blueprint.length(settings.length), blueprint.reading(settings.column, False)
    reading = classifying.as_scored(blueprint, reading, settings)
    found = corpus.read(settings.selection, blueprint.tokenizer, reading, length, settings.seed, packing=None, day=DAY)
    if found.endless and wanted + settings.held_out > ROWS.most:
        raise ShardwrightError(f"--data random has no end; ask for at most {ROWS.most:,} samples of it")
    if len(found) < settings.held_out + bool(wanted):
        raise ShardwrightError(f"the data has only {len(found)} samples; lower --held-out, or give more data")
    if (count := min(wanted, len(found) - settings.held_out)) < wanted:
        log.info(f"the data has {count} samples to calibrate on, fewer than the {wanted} asked for")
    order = corpus.Order(found, settings.seed) if settings.shuffle else range(len(found))
    documents = (document for i in range(count + settings.held_out) for document in found.documents(order[i]))
    chosen = [like(x, np.maximum(x, ~x).astype(np.int64)) for x in documents]
    count *= len(chosen) // (count + settings.held_out)  # a pair's documents stay together
    return chosen[:count], chosen[count:], any(part.stops for part in corpus.sources_of(found))


def _share(documents: Documents) -> Documents:
    """The longest first, each to the rank that has the fewest tokens."""
    loads, mine = np.zeros(job.size()), []
    for ids in sorted(documents, key=len, reverse=True):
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
    samples: Documents,
    held_out: Documents,
    sizes: tuple[int, int],
    table: Results,
) -> tuple[list[Flow], Flow, OffloadStore]:
    """Says what memory it will take, and embeds this rank's samples."""
    device, recipe = job.join().device, targets.recipe
    calibrating, scored = (stack.batched(_share(some), budget.tokens_at_once(device)) for some in (samples, held_out))
    counts = [one.tokens for one in calibrating + scored]
    tokens = sum(counts), max(counts, default=0)
    plan = control.together(CALL, lambda: budget.make(stack, targets, settings, sizes, tokens, device, job.size()))
    places = {"device": "on the device", "cpu": "in host memory", "disk": "on disk"}
    log.info(
        f"quantizing {len(targets.modules)} layers to {recipe.scheme} by {recipe.method}"
        + (f" on {sum(map(len, samples)):,} tokens, which wait {places[plan.place]}" if samples else "")
        + f"; a rank's tensors will take about {size_text(max(control.gather(CALL, plan.peak)))}"
    )
    store, every = control.together(CALL, partial(OffloadStore, plan.place)), calibrating + scored
    if first := next((image for ids in samples + held_out for image in images_of(ids)), None):
        every = with_features(original, reader.checkpoint, first, every, store)
    weights = stack.slots(reader.read(sorted(stack.chain.before))) if samples or held_out else {}
    quantized = weights | stack.slots({name: one.dequantized(torch.float32) for name, (one,) in table.items()})

    def embed() -> tuple[list[Flow], Flow, OffloadStore]:
        flows, room = [], plan.paused
        for index, one in enumerate(every):
            kept, calibrates = store.put(stack.embed(one, quantized)), index < len(calibrating)
            room -= one.tokens
            twin = None
            if recipe.uses("gptaq") or not calibrates:
                twin = store.put(stack.embed(one, weights)) if table else kept
            calls = stack.record(one, quantized, store), stack.record(one, weights, store) if twin else None
            flows.append(Flow(one, kept, twin, calibrates, room >= 0, calls))
        (few,) = stack.batched([np.arange(4)], 4)
        calls = stack.record(few, weights, store), None
        return flows, Flow(few, store.put(stack.embed(few, weights)), None, calls=calls), store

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


@announced("measuring the KL")
def _divergence(stack: Stack, reader: WeightReader, flows: list[Flow]) -> float:
    """The mean KL(original || quantized) over held-out tokens that predict another, or a classifier's documents."""
    weights, head, config = stack.slots(reader.read(sorted(stack.chain.after))), stack.head, stack.spec.model.config
    total, count = 0.0, 0
    for flow in flows:
        assert flow.unquantized is not None
        documents = flow.samples.documents
        if head.pools:
            starts = np.cumsum([0, *map(len, documents[:-1])])
            predicts = torch.from_numpy(classifier.scored_tokens(np.concatenate(documents), starts, config))
        else:
            predicts = torch.from_numpy(np.concatenate([np.arange(len(ids))[::-1] > 0 for ids in documents]))
        sides = [stack.head_input(flow.samples, kept(), weights)[predicts] for kept in (flow.unquantized, flow.hidden)]
        with swapped(weights):
            for part in loss.chunks(len(sides[0]), 4 * head.outputs, sides[0].device):
                total += float(head.divergences(sides[0][part], sides[1][part]).sum())
        count += len(sides[0])
    totals, counts = zip(*control.gather(CALL, (total, count), patient=True), strict=True)
    return sum(totals) / max(1, sum(counts))
