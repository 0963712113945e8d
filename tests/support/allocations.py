import time
from itertools import accumulate
from unittest.mock import patch

import torch

import shardwright as sw
from shardwright.runtime import private
from shardwright.runtime.comm import collectives


def _wait_and_yield(watched, wait=collectives._Watched.wait):
    """The profiler misses what another thread frees. So gloo's must let go of a collective's tensors before we do."""
    wait(watched)
    time.sleep(0.005)


def measured(model, batch, micro_batch_size):
    """The peak of a step's tensors by torch's own allocator, with AdamW's two moments, and the bytes that it sends."""
    model.zero_grad()
    before, weights = collectives.bytes_sent.total(), sum(private.local(p).nbytes for p in model.parameters())
    with (
        patch.object(collectives._Watched, "wait", _wait_and_yield),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        sw.forward_backward(model, batch, micro_batch_size)
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    model.zero_grad()
    return 3 * weights + max(accumulate(size for _, size in events)), collectives.bytes_sent.total() - before
