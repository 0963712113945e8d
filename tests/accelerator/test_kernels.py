"""The accelerator's attention kernels against a direct statement of attention, and how one is chosen."""

import pytest
import torch

from shardwright.config.recipe import Group
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize import grid, solver
from shardwright.kernels.attention import choice
from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence.ring import attend
from shardwright.runtime.comm import job
from shardwright.runtime.logs import log
from tests.support.attention import alone, assert_exact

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
        return set(choice.used.values())

    assert on_accelerator(2, main) == [{kernel}] * 2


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
