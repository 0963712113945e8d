import gc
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


def peak_above_start(work):
    """Of the tensors that it makes, by torch's own allocator."""
    gc.collect()  # or an earlier test's model may be freed meanwhile, which would lower the peak
    with (
        patch.object(collectives._Watched, "wait", _wait_and_yield),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        work()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return max(accumulate(size for _, size in events))


def measured(model, batch, micro_batch_size):
    """The peak of a step's tensors, with the weights and AdamW's two moments, and the bytes that it sends."""
    model.zero_grad()
    before, weights = collectives.bytes_sent.total(), sum(private.local(p).nbytes for p in model.parameters())
    peak = peak_above_start(lambda: sw.forward_backward(model, batch, micro_batch_size))
    model.zero_grad()
    return 3 * weights + peak, collectives.bytes_sent.total() - before
