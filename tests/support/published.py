"""Tiny models with each kind of layer that a family's published ones have, as the sweep builds them."""

import copy
from functools import cache

import shardwright as sw
from scripts import sweep
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_step


@cache
def _built(family):
    return sweep.build(family)[0]


def model(family):
    return copy.deepcopy(_built(family))


def assert_equal(family, layout, batch=None, micro_batch_size=None, **options):
    batch = tiny.packed() if batch is None else batch
    laid_out, reference = sw.parallelize(model(family), layout, "float32", **options), model(family)
    assert_step(laid_out, reference, batch, micro_batch_size=micro_batch_size)
    assert_close(sw.logits(laid_out, batch), oracle.run(reference, batch).logits, "logits")
