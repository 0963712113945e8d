"""Gives calibration samples the features of their images. The towers are gone before any block is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardwright.families.probe.images import probe_images
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.vision import interface
from shardwright.families.vision.images import Image, images_of, types_of
from shardwright.families.vision.merging import Insert, Merge
from shardwright.jobs.quantize import CALL
from shardwright.jobs.quantize.original import Original
from shardwright.jobs.quantize.stack import Samples
from shardwright.models import towers
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime.comm import control, job
from shardwright.runtime.memory.store import OffloadStore


@torch.no_grad()
def with_features(
    original: Original, checkpoint: Checkpoint, first: Image, mine: list[Samples], store: OffloadStore
) -> list[Samples]:
    """Encodes this rank's images. All ranks call it, with one image for the probe."""
    spec = original.spec
    model = towers.read(original.blueprint, original.dtype, None if spec.towers else checkpoint)
    run = partial(interface.features, model, dtype=original.dtype, device=job.join().device)

    def seeing(merge: Merge, samples: Samples) -> Samples:
        if not (images := [image for document in samples.documents for image in images_of(document)]):
            return samples
        rows = store.put(torch.cat([merge.rows(run(image.kind, image.inputs())) for image in images]))
        slots = np.flatnonzero(np.concatenate(list(map(types_of, samples.documents))))
        made = replace(samples, insert=partial(_insert, merge, rows, slots, samples.tokens))
        made = made if samples.attention else replace(made, typed_as=interface.type_inputs(model))
        if not interface.has_axes(model):
            return made
        each = [interface.axes(model, x, types_of(x), images_of(x)) for x in samples.documents]
        return replace(made, axes=np.concatenate(each, 1)[:, None] if samples.attention else np.stack(each, 1))

    merge = control.together(CALL, lambda: probe_images(spec, probe_packing(spec), [first], run))
    return control.together(CALL, lambda: [seeing(merge, samples) for samples in mine])


def _insert(merge: Merge, rows: Callable[[], Tensor], slots: np.ndarray, count: int) -> Insert:
    return Insert(merge, rows(), slots, count)
