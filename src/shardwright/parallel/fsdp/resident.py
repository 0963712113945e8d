"""Gathers a model's weights once, for many forwards without gradients. Quantized ones stay bytes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwright.families.hooks import swapped
from shardwright.parallel.fsdp.bucket import Bucket, QuantizedBucket
from shardwright.parallel.fsdp.unit import shown
from shardwright.parallel.state import ParallelState
from shardwright.runtime.memory import transfer
from shardwright.runtime.patching import replace_attributes


def _buckets(state: ParallelState) -> list[Bucket]:
    return [bucket for unit in state.units for bucket in unit.buckets]


def bytes_needed(state: ParallelState) -> int:
    """Returns the memory that `weights` takes, beyond what the rank holds already."""
    is_rounded = state.options.keeps_quantized
    made = (x for x in _buckets(state) if is_rounded or x.is_copied or x.codec.stored != x.codec.compute)
    return sum(param.used_shape.numel() * param.codec.compute.itemsize for bucket in made for param in bucket.params)


def bytes_in_transit(state: ParallelState) -> int:
    """Returns the most that a forward holds without `weights`: the root unit, a block, and the block after it."""
    root, *others = (
        sum(p.module_shape.numel() for bucket in unit.buckets for p in bucket.params) * state.options.dtype.itemsize
        for unit in state.units
    )
    return root + sum(sorted(others)[-2:])


def is_shared(state: ParallelState) -> bool:
    """Returns whether ranks gather weights from others that have other tokens."""
    return state.mesh.size("shard", "expert_shard") > 1 and not state.options.offload


@contextmanager
def weights(state: ParallelState) -> Iterator[None]:
    """Gives each module its whole weights for a while, in which a forward gathers nothing. All ranks enter it."""
    with ExitStack() as undo:
        for unit in state.units:
            for bucket in unit.buckets:
                gathered = Bucket.all_gather(bucket).wait()
                if isinstance(bucket, QuantizedBucket):
                    undo.enter_context(replace_attributes(bucket, resident=gathered))
                else:
                    undo.enter_context(swapped(shown(dict(zip(bucket.params, gathered, strict=True)))))
            packed = [bucket for bucket in unit.buckets if isinstance(bucket, QuantizedBucket)]
            undo.enter_context(replace_attributes(unit, buckets=packed))
        if state.options.cpu_offload:
            transfer.finish_uploads(state.mesh.device)
        yield
