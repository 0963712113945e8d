"""The self-test's trials of the jobs pass, and each fails on a seeded fault."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest

import shardwright as sw
from shardwright.checkpoint import loading
from shardwright.jobs import selftest
from shardwright.jobs.quantize import moments
from shardwright.runtime.memory import lazy


def optimizer_state_is_not_restored():
    load = loading.load
    return patch.object(
        loading, "load", lambda path, state, optimizer: (load(path, state, optimizer), optimizer.state.clear())
    )


def offloaded_weights_arrive_changed():
    return patch("shardwright.parallel.fsdp.bucket.brought", lambda *arguments: lazy.brought(*arguments) * 1.001)


def the_hessian_is_of_other_inputs():
    add = moments.Moments.add
    return patch.object(moments.Moments, "add", lambda self, one: add(self, one._replace(x=one.x.flip(-1))))


@pytest.mark.parametrize(
    ("trial", "fault", "caught_by"),
    [
        (selftest._resume, optimizer_state_is_not_restored, "the losses after resuming"),
        (selftest._generate, offloaded_weights_arrive_changed, "each new token's logits"),
        (selftest._quantize, the_hessian_is_of_other_inputs, "GPTQ's KL over rounding's"),
    ],
)
@pytest.mark.sample(1)
def test_a_trial_passes_when_sound_and_catches_a_fault(on_ranks, trial, fault, caught_by):
    def failures(seeded):
        with selftest._saved_model() as folder, seeded():
            return {c.what for result in trial(folder) for c in result.comparisons if not c.passed}

    assert on_ranks(2, failures, nullcontext) == [set()] * 2
    assert all(caught_by in found for found in on_ranks(2, failures, fault))


@pytest.mark.thorough
def test_the_bare_check_covers_both_types_the_offloads_and_the_jobs():
    report = sw.check(bench_iters=1)
    assert report.passed
    assert {result.mode for result in report.results} >= {"correctness", "resume", "generate", "quantize"}
    assert {result.variant for result in report.results} >= {"bfloat16", "--cpu-offload", "--activation-offload disk"}
    assert {result.variant for result in report.results} >= {"experts", "hybrid"}
    assert "bfloat16 with a soft cap: tiled attention (unfused)" in report.kernels
