"""The accelerator's attention kernels against a direct statement of attention, and how one is chosen."""

import gc
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.nn import attention as switch

import shardwright as sw
from shardwright.config.recipe import Group
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize import grid, solver
from shardwright.kernels import grouped, installed
from shardwright.kernels.attention import choice
from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence.ring import attend
from shardwright.plan.tracker import Tracker
from shardwright.runtime import private
from shardwright.runtime.comm import job
from shardwright.runtime.logs import log
from tests.support import oracle, tiny
from tests.support.attention import alone, assert_exact
from tests.support.equal import assert_step
from tests.support.tf32 import tf32

FLASH, EFFICIENT, FLEX = "flash attention", "memory-efficient attention", "FlexAttention"


@pytest.mark.parametrize(
    ("dtype", "width", "window", "softcap", "kernel"),
    [
        (torch.bfloat16, 64, None, None, FLASH),
        (torch.bfloat16, 20, 5, None, FLASH),
        (torch.bfloat16, 64, 300, None, FLASH),
        (torch.bfloat16, 512, None, None, EFFICIENT),
        (torch.float32, 20, None, None, EFFICIENT),
        (torch.bfloat16, 64, None, 1.5, FLEX),
        (torch.bfloat16, 64, 300, 1.5, FLEX),
        (torch.float32, 16, 5, None, FLEX),
        (torch.float32, 16, 300, 1.5, FLEX),
    ],
)
def test_attention_and_its_gradients_are_exact_on_a_fused_kernel(on_accelerator, dtype, width, window, softcap, kernel):
    def main():
        choice.used.clear()
        assert_exact(job.join().device, dtype, 1e-4 if dtype == torch.float32 else 3e-2, window, softcap, width)
        return {FLASH if name.startswith("FlashAttention") else name for name in choice.used.values()}

    assert on_accelerator(2, main) == [{kernel}] * 2


def kernel_for(lengths, dtype=torch.bfloat16, width=64, dropout=0.0):
    x = torch.ones(sum(lengths), 2, width, dtype=dtype, device=job.join().device).requires_grad_()
    for remembered in (choice._fused, choice.proven, installed.has):
        getattr(remembered, "cache_clear", int)()
    choice.used.clear()
    attend(x, x, x, None, alone(lengths, None, Softmax(1, dropout=dropout), seed=0)).sum().backward()
    choice._fused.cache_clear()
    return choice.used.popitem()[1]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("present", "broken", "dropout", "expected"),
    [
        ("FA3 FA4", "", 0.0, "FlashAttention 3"),
        ("FA4", "", 0.0, "FlashAttention 4"),
        ("FA3 FA4", "FA3", 0.0, "FlashAttention 4"),
        ("FA3 FA4", "", 0.1, FLASH),
    ],
)
def test_the_latest_flash_attention_that_passes_is_switched_on_for_our_calls_alone(
    on_accelerator, present, broken, dropout, expected
):
    def main():
        modules, real, active = (
            [installed.FLASH_ATTENTIONS[name][0] for name in present.split()],
            private.flash_attention_backward,
            [],
        )

        def backward(*args, **kwargs):
            active.append(switch.current_flash_attention_impl())
            return [x * (2 if active[-1] == broken else 1) for x in real(*args, **kwargs)]

        for name in installed.FLASH_ATTENTIONS:
            switch.register_flash_attention_impl(name, register_fn=lambda: SimpleNamespace(remove=int))
        with (
            patch.object(installed, "has", modules.__contains__),
            patch.object(installed, "FA4_TORCH", "2"),
            patch.object(private, "flash_attention_backward", backward),
        ):
            return kernel_for([9], dropout=dropout), active[-1], switch.current_flash_attention_impl()

    assert on_accelerator(2, main) == [(expected, None if dropout else f"FA{expected[-1]}", None)] * 2


@pytest.mark.simulated
def test_cudnn_takes_only_lengths_that_will_come_again_and_only_if_torch_allows_it(on_accelerator):
    def main():
        found = [kernel_for([1024], width=16), kernel_for([1024, 9], width=16)]
        with switch.sdpa_kernel(switch.SDPBackend.FLASH_ATTENTION):
            return [*found, kernel_for([1024], width=16)]

    assert on_accelerator(2, main) == [["cuDNN attention", FLASH, FLASH]] * 2


@pytest.mark.simulated
def test_tf32_does_not_fail_a_sound_kernel(on_accelerator):
    def main():
        with tf32():
            return kernel_for([9], torch.float32), torch.get_float32_matmul_precision()

    assert on_accelerator(2, main) == [(EFFICIENT, "high")] * 2


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 16), (torch.bfloat16, 264)])
def test_short_documents_beside_a_long_one_take_no_more_memory_than_a_dry_run_counts(on_accelerator, dtype, width):
    def step(lengths, device):
        x = torch.ones(sum(lengths), 2, width, dtype=dtype, device=device).requires_grad_()
        attend(x, x, x, None, alone(lengths, None, Softmax(1), seed=0)).backward(x.detach())

    def main():
        lengths, device = [512, *[11] * 48], job.join().device
        step([9], device)
        gc.collect()  # or an earlier test's tensors may be freed meanwhile
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step(lengths, device)
        with job.faking(0, 1, device.type), (tracker := Tracker()).watching():
            step([sum(lengths)], "meta")
        return (torch.accelerator.max_memory_allocated() - before) / max(tracker.peaks.values())

    assert 0.5 < on_accelerator(2, main)[0] < 1.05


@pytest.mark.simulated
def test_a_grouped_product_that_leaves_an_empty_experts_gradient_unwritten_is_not_used(on_accelerator, folder_of):
    def main(folder):
        real = grouped.grouped_mm

        def faulty(x, weights, offs):
            is_empty = offs.diff(prepend=offs.new_zeros(1))[:, None, None] == 0
            (weights := weights.view_as(weights)).register_hook(
                lambda grad: grad.where(~is_empty, torch.empty_like(grad))
            )
            return real(x, weights, offs=offs)

        grouped._proven.cache_clear()
        with patch.object(grouped, "grouped_mm", faulty):
            assert not grouped.has_kernel(torch.ones(1, device="sim"))
            assert_step(sw.load(folder, "ep", "float32"), oracle.load(folder), tiny.plain(2, 2))
        grouped._proven.cache_clear()
        assert grouped.has_kernel(torch.ones(1, device="sim"))

    on_accelerator(2, main, folder_of("qwen3_moe", num_experts=16))


@pytest.mark.simulated
def test_check_says_what_is_missing_and_what_that_costs(on_accelerator, folder_of):
    def main(folder):
        with patch.object(installed, "has", lambda name: name in ("triton", "mamba_ssm")):
            return sw.check(folder, mode="correctness", length=8).notes

    *_, fla, flash = on_accelerator(2, main, folder_of())[0]
    assert "fla-core is missing, so" in fla and "FlashAttention 4 is missing, so" in flash and "[gpu]" in flash


def test_the_slow_kernel_is_announced_once(on_accelerator):
    def main():
        said, x = [], torch.ones(9, 2, 24, dtype=torch.bfloat16, device=job.join().device)
        log.addFilter(listen := lambda record: said.append(record.getMessage()))
        for _ in range(2):
            attend(x, x, x, None, alone([9], None, Softmax(1, softcap=2.0, dropout=0.1), seed=0))
        log.removeFilter(listen)
        return said

    (said,) = on_accelerator(2, main)[0]
    assert "no fused attention here takes bfloat16 with a soft cap and dropout at a head size of 24" in said


def test_the_solvers_recorded_loop_is_its_plain_loop(on_accelerator):
    def main():
        weight, x = (
            torch.randn(rows, 160, generator=torch.Generator().manual_seed(0)).to(job.join().device)
            for rows in (24, 400)
        )
        found = grid.fit(weight, None, (1, 32), Group(), Scaling(Group().weights, torch.float32))
        factor = solver.factorize(x.T @ x, 0.01, True)
        recorded, _ = solver.solve(weight, found, factor, loops := {})
        assert any(loop.run != loop.loop for loop in loops.values())
        for loop in loops.values():
            loop.run = loop.loop
        assert torch.equal(recorded, solver.solve(weight, found, factor, loops)[0])

    on_accelerator(2, main)
