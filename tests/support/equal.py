"""What "equal" means: loss, logits, every gradient and the gradient norm match the oracle. It runs on each rank."""

import hashlib
import os
import pickle
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock
from torch.distributed.tensor import DTensor

import shardwright as sw
from tests.support import oracle, tiny

TOLERANCE = 1e-4
ORACLE_CACHE = "SHARDWRIGHT_TEST_ORACLE"  # the variable that names its folder


def whole(tensor):
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(ours, theirs, what, floor=0.0, tolerance=TOLERANCE):
    ours, theirs = torch.as_tensor(ours).detach().cpu().double(), torch.as_tensor(theirs).detach().double()
    assert ours.shape == theirs.shape, f"{what}: shape {ours.shape}, expected {theirs.shape}"
    error, size = (ours - theirs).norm(), theirs.norm()
    assert error <= tolerance * size + floor, f"{what}: off by {error:.2e}, of {size:.2e}"


def held_names(model):
    """The parameters of all ranks. A pipeline stage has only its own."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    everywhere = [names]
    if dist.is_initialized():
        everywhere = [None] * dist.get_world_size()
        dist.all_gather_object(everywhere, names)
    return {name for theirs in everywhere for name in theirs}


def assert_gradients(model, expected, factor=1):
    assert not (differing := held_names(model) ^ set(expected.grads)), f"only one side has {sorted(differing)}"
    grads = {name: None if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}
    for name, grad in grads.items():
        if expected.grads[name] is None:
            assert grad is None, f"{name} has a gradient, and should have none"
        else:
            # A key's bias has a true gradient of zero, so both sides hold rounding alone.
            assert grad is not None, f"{name} has no gradient"
            assert_close(grad, expected.grads[name] * factor, name, floor=1e-7 * expected.norm * factor)


def assert_step(model, reference, batch, **options):
    return assert_step_gives(model, oracle.run(reference, batch), batch, **options)


def assert_step_gives(model, expected, batch, **options):
    model.zero_grad()
    loss = sw.forward_backward(model, batch, **options)
    assert_close(loss, expected.loss, "loss", tolerance=1e-5)
    assert_gradients(model, expected)
    assert_close(sw.clip_grad_norm(model, float("inf")), expected.norm, "gradient norm")
    return expected


def expected_of(folder, batches):
    """The oracle's results, computed once for all ranks and all cases that have these files and these batches."""
    files = [file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()]
    values = [{key: x.tolist() for key, x in batch.items()} for batch in batches]
    kept = Path(os.environ[ORACLE_CACHE], hashlib.sha256(pickle.dumps((files, repr(values)))).hexdigest())
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists():
            reference = oracle.load(folder)
            torch.save([vars(oracle.run(reference, batch)) for batch in batches], kept)
    return [oracle.Expected(**fields) for fields in torch.load(kept)]


def assert_equal(folder, layout, batches=None, micro_batch_size=None, **options):
    model, batches = sw.load(folder, layout, "float32", **options), list(tiny.batches() if batches is None else batches)
    for batch, expected in zip(batches, expected_of(folder, batches), strict=True):
        assert_step_gives(model, expected, batch, micro_batch_size=micro_batch_size)
        assert_close(sw.logits(model, batch), expected.logits, "logits")
        with torch.no_grad():
            assert_close(sw.token_logprobs(model, batch), expected.logprobs, "log-probabilities")


def ranks_of(layout):
    axes = [axis for axis in layout.split(",") if not axis.startswith("ep=")] or [layout]
    return int(torch.tensor([int(axis.split("=")[1]) for axis in axes]).prod())
