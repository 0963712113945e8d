"""The probe of images: what a model does with their features, and whether our packed forward can do the same.

A miniature reads documents with two images each, by the model's own forward. Its towers are replaced by random
features, in the form that the real towers gave for one of the user's images. We then look for the `Merge` under which
a shuffled row of those documents has the same logits.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.families.hooks import first_of, hidden_of
from shardwright.families.mixers import gathered
from shardwright.families.mixers.gathered import Gathering
from shardwright.families.mixers.patches import using_row
from shardwright.families.probe.trial import Failed, Trial, close
from shardwright.families.probe.verdicts import PackingVerdict, needed_for, probed
from shardwright.families.spec import ModelSpec
from shardwright.families.vision import interface
from shardwright.families.vision.images import TYPES, Image, Inputs, runs
from shardwright.families.vision.interface import EMBEDDING, Stream
from shardwright.families.vision.merging import Insert, Merge
from shardwright.runtime.patching import replace_attributes

GRIDS = ((2, 3), (3, 2))  # of the two images' tokens, which are more than a miniature's window
SIZE = math.prod(GRIDS[0])
SPECIAL = re.compile(r"((?:image|video|audio|vision|[be]o[ia])\w*_token)_(id|index)")
FRAME = ("vision_start", "{}_start", "boi"), ("vision_end", "{}_end", "eoi")


@torch.no_grad()
def probe_images(
    spec: ModelSpec, packing: PackingVerdict, images: Sequence[Image], run: Callable[..., Any], output: Any = None
) -> Merge:
    """Returns how the model takes images of one kind, or refuses them. `run(kind, inputs)` runs its real towers.

    `output` is what they have made of the first image, if that is at hand.
    """
    kind, width = images[0].kind, spec.embedding.weight.shape[-1]
    image = images[0]
    with needed_for(spec, f"be given {kind}s", "use plain transformers for those"):
        if not interface.tower_inputs(spec.model, kind):
            raise Failed(f"it has no get_{kind}_features whose result replaces tokens")
        if image.marks_more and interface.type_inputs(spec.model):
            raise Failed("it treats more tokens as an image's than its placeholders")
        if interface.has_axes(spec.model) and "dynamic" in str(getattr(spec.config, "rope_parameters", "")):
            raise Failed("its rotary frequencies depend on the length")
        inputs = image.inputs()
        output = run(kind, inputs) if output is None else output
        if not (streams := interface.streams(output, width)):
            raise Failed("its towers do not give an embedding for each token")
        if image.with_next:
            apart = torch.cat([interface.rows(x, EMBEDDING) for x in (output, run(kind, images[1].inputs()))]).float()
            together = interface.rows(run(kind, image.with_next()), EMBEDDING)
            bound = max(1e-3, 16 * torch.finfo(together.dtype).eps) * apart.norm()
            if apart.shape != together.shape or (apart - together).norm() > bound:
                raise Failed("its towers give other features for two images together than for each alone")
        question = kind, packing.obstacle, packing.gathering
        return probed(spec, question, partial(_merge, packing, replace(image, inputs=inputs.copy), output, streams))


def _renumbered(model: Any, vocabulary: int) -> dict[str, int]:
    """Gives the tokens that mark media the last ids of a miniature's vocabulary. Returns them by name."""
    ids: dict[str, int] = {}
    for owner in (model.config, model.config.get_text_config(), *model.modules()):
        for name, value in list(vars(owner).items()):
            if (found := SPECIAL.fullmatch(name)) and type(value) is int:
                setattr(owner, name, ids.setdefault(found[1].removesuffix("_token"), vocabulary - 1 - len(ids)))
    return ids


def _documents(trial: Trial, kind: str) -> tuple[Tensor, np.ndarray]:
    """Two documents (2, L) of text and two images, and their types (L,)."""
    vocabulary = trial.head.vocabulary
    special = _renumbered(trial.spec.model, vocabulary)
    before, after = ([special[key] for x in names if (key := x.format(kind)) in special][:1] for names in FRAME)
    image = [*before, *[special[kind]] * SIZE, *after]
    texts = (trial.ids % (vocabulary - len(special) - 4) + 4).tolist()
    ids = torch.tensor([[*text[:2], *image, text[2], *image, *text[3:6]] for text in texts])
    return ids, (ids[0] == special[kind]).numpy() * TYPES[kind]


def _small_grids(image: Image, tokens: int) -> Inputs:
    """Those of the two images. A token is a square of patches."""
    made = {name: torch.cat([x[:1], x[:1]]) for name, x in image.grids.items()}
    for name in (name for name in made if name.endswith("grid_thw")):
        side = round(math.sqrt(int(image.grids[name].prod(1).sum()) / tokens))
        made[name] = torch.tensor([[1, height * side, width * side] for height, width in GRIDS])
    return made


def _by_its_own_forward(spec: ModelSpec, kind: str, inputs: Inputs, output: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits of one document, and what was added to each block's output before the next block."""
    entered, left, calls, model = list[Tensor](), list[Tensor](), list[None](), spec.model
    own = signature(interface.encoder(model, kind))

    def towers(*args: Any, **kwargs: Any) -> Any:
        taken = interface.tower_inputs(model, kind)
        for name, value in own.bind(*args, **kwargs).arguments.items():
            usual = inputs.get(name, getattr(model.config, name, own.parameters[name].default))
            is_same = torch.equal(value, usual) if isinstance(value, Tensor) else value is None or value == usual
            if name in taken and not is_same:
                raise Failed(f"its forward gives its towers another {name} than the processor and the config do")
        calls.append(None)
        return output

    with ExitStack() as undo:
        for owner in {model, model.base_model}:
            undo.enter_context(replace_attributes(owner, **{f"get_{kind}_features": towers}))
        for block in spec.blocks.values():
            enter = block.register_forward_pre_hook(
                lambda _, args, kwargs: entered.append(hidden_of(args, kwargs).clone()), with_kwargs=True
            )
            undo.enter_context(enter)
            undo.enter_context(block.register_forward_hook(lambda _, __, x: left.append(first_of(x).clone())))
        logits = spec.head_kind(spec).own_forward(**inputs)[0]
    if len(calls) != 1:
        raise Failed(f"its forward does not call get_{kind}_features once")
    return logits, {name: b - a for name, a, b in zip(spec.blocks, left, entered[1:], strict=False)}


@torch.no_grad()
def _merge(packing: PackingVerdict, image: Image, output: Any, streams: list[Stream], trial: Trial) -> Merge:
    spec, model, kind = trial.spec, trial.spec.model, image.kind
    ids, types = _documents(trial, kind)
    grids, truths = _small_grids(image, len(interface.rows(output, EMBEDDING))), []
    features = [{name: torch.randn(2 * SIZE, spec.embedding.weight.shape[-1]) for name in streams} for _ in ids]
    for row, given in zip(ids.split(1), features, strict=True):
        inputs = image.inputs() | grids | {"input_ids": row, "attention_mask": torch.ones_like(row)}
        inputs |= dict.fromkeys(interface.type_inputs(model), torch.from_numpy(types)[None])
        logits, changes = _by_its_own_forward(spec, kind, inputs, interface.with_rows(output, given))
        truths.append(logits)
    pairs = product(changes.items(), given.items())
    added = tuple(
        (block, name) for (block, change), (name, x) in pairs if close(change[0, torch.from_numpy(types > 0)], x)
    )
    names = EMBEDDING, *(name for _, name in added)
    rows = torch.cat([torch.stack([given[name] for name in names], 1) for given in features])
    axes = None
    if interface.has_axes(model):
        both = [replace(image, grids=grids)]
        axes = torch.from_numpy(np.stack([interface.axes(model, x, types, both) for x in ids.numpy()], 1))
    trial = replace(trial, ids=ids, logits=torch.cat(truths))
    with gathered.install(spec, packing.gathering or Gathering()):
        for adds, full, sliding in product((False, True), repeat=3):
            merge = Merge(added, adds, (full, sliding))
            if _is_exact(trial, packing, Insert(merge, rows, np.zeros(0), ids.numel()), np.tile(types, 2), axes):
                return merge
    raise Failed("it does more with them than to embed their tokens, place them and let them see each other")


def _is_exact(trial: Trial, packing: PackingVerdict, insert: Insert, types: np.ndarray, axes: Tensor | None) -> bool:
    order = torch.arange(len(types))
    if packing.obstacle:
        inputs = trial.padded() | ({} if axes is None else {"position_ids": axes})
        inputs |= dict.fromkeys(interface.type_inputs(trial.spec.model), torch.from_numpy(types).view_as(trial.ids))
        scope: Callable[[], Any] = partial(using_row, trial.spec, None)
    else:
        order, images = torch.randperm(len(types)), torch.zeros(len(types), dtype=torch.long)
        for number, run in enumerate(runs(types), 1):
            images[run.start : run.stop] = number
        inputs, scope = trial.packed(order, packing.gathering, axes, images)
    with scope(), replace(insert, slots=order.argsort().numpy()[types > 0]).applied(trial.spec, trial.spec.blocks):
        head = trial.head
        logits = head.logits(head.input_of(**inputs))
    return close(logits.flatten(0, 1), trial.logits.flatten(0, 1)[order])
