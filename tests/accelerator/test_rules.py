"""A seeded fault for each rule of the simulated accelerator, beside the same work done soundly."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardwright.kernels.attention.cuda import Efficient
from shardwright.kernels.attention.geometry import Blocks, Spans
from shardwright.kernels.attention.tiled import Softmax
from tests.support.tf32 import tf32

pytestmark = pytest.mark.simulated


def ones(*shape):
    return torch.ones(shape or 4, device="sim")


def test_each_rank_has_its_own_device_and_each_thread_starts_on_the_first(on_accelerator):
    def main():
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(torch.accelerator.current_device_index).result() == 0
            if dist.get_rank():
                with pytest.raises(RuntimeError, match="on device 1 opened a second context, on device 0"):
                    thread.submit(ones).result()
        return ones().device.index

    assert on_accelerator(2, main) == [0, 1]


def test_devices_do_not_mix_and_new_or_released_memory_is_not_usable(on_accelerator):
    def main():
        assert (ones() + torch.tensor(1.0)).tolist() == [2] * 4
        with pytest.raises(RuntimeError, match="on the same device"):
            ones() + torch.ones(4)
        assert torch.empty(4, device="sim").isnan().all()
        (x := ones()).untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="the storage was released"):
            x.sum()
        with pytest.raises(torch.OutOfMemoryError):
            ones(1 << 40)

    on_accelerator(2, main)


def test_a_download_is_poison_until_the_host_waits_for_its_stream(on_accelerator):
    def main():
        x, host, side = ones(), torch.zeros(4, pin_memory=True), torch.sim.Stream()
        assert host.is_pinned()
        side.wait_stream(torch.sim.current_stream())
        with side:
            host.copy_(x, non_blocking=True)
        torch.sim.current_stream().synchronize()
        assert host.isnan().all()
        with pytest.raises(RuntimeError, match="did not wait for the download"):
            host.to("sim", non_blocking=True)
        side.synchronize()
        assert host.tolist() == [1] * 4

    on_accelerator(2, main)


def test_an_upload_is_waited_for_by_its_readers_and_by_the_writer_of_its_source(on_accelerator):
    def main():
        host, side = torch.ones(4, pin_memory=True), torch.sim.Stream()
        with side:
            x = host.to("sim", non_blocking=True)
        with pytest.raises(RuntimeError, match="aten::sum on stream 0 did not wait for upload"):
            x.sum()
        host.zero_()
        with pytest.raises(RuntimeError, match="the host wrote to pinned memory during its upload"):
            side.synchronize()
        assert x.sum() == 4

    on_accelerator(2, main)


def test_memory_that_another_stream_uses_is_freed_only_once_that_is_recorded(on_accelerator):
    def use_and_free(records):
        x, side = ones(), torch.sim.Stream()
        side.wait_stream(torch.sim.current_stream())
        with side:
            x.neg_()
        if records:
            x.record_stream(side)
        del x
        ones()

    def main():
        use_and_free(records=True)
        with pytest.raises(RuntimeError, match="was freed while aten::neg_"):
            use_and_free(records=False)

    on_accelerator(2, main)


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x * 2, 0),
        (lambda x: torch.ones(4).pin_memory().to("sim", non_blocking=True), 0),
        (lambda x: torch.ones(4).to("sim", non_blocking=True), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
    ],
)
def test_waits_for_the_device_are_counted(on_accelerator, work, waits):
    def main():
        x, before = ones(), torch.sim.counts()
        work(x)
        return sum(count for name, count in (torch.sim.counts() - before).items() if name.startswith("wait"))

    assert on_accelerator(2, main) == [waits] * 2


def test_collectives_take_contiguous_device_tensors_and_batched_sends(on_accelerator):
    def main():
        with pytest.raises(dist.DistBackendError, match="device type cpu"):
            dist.all_reduce(torch.ones(4))
        with pytest.raises(dist.DistBackendError, match="must be contiguous"):
            dist.all_reduce(ones(2, 3).T)
        peer, arrived = 1 - dist.get_rank(), ones()
        with pytest.raises(dist.DistBackendError, match="outside batch_isend_irecv"):
            dist.isend(ones(), peer)
        batch = [dist.P2POp(dist.isend, ones() * peer, peer), dist.P2POp(dist.irecv, arrived, peer)]
        works = dist.batch_isend_irecv(batch)
        assert torch.sim.peek(arrived).isnan().all()
        for work in works:
            work.wait()
        return arrived.tolist()

    assert on_accelerator(2, main) == [[0] * 4, [1] * 4]


def test_a_collectives_output_is_poison_and_its_input_is_busy_until_it_is_waited_for(on_accelerator):
    def main():
        x, total = ones(4), ones(2)
        work = dist.reduce_scatter_tensor(total, x, async_op=True)
        assert torch.sim.peek(total).isnan().all()
        for too_soon in (total.sum, x.zero_):
            with pytest.raises(RuntimeError, match="did not wait for collective reduce_scatter"):
                too_soon()
        work.wait()
        return total.tolist()

    assert on_accelerator(2, main) == [[2, 2]] * 2


def test_what_was_sent_is_reused_only_once_the_host_has_waited_for_the_device(on_accelerator):
    def reserved_by(make):
        gc.collect()  # or an earlier test's tensors may be freed meanwhile
        torch.sim.synchronize()
        before, peer = torch.accelerator.memory_reserved(), 1 - dist.get_rank()
        for _ in range(4):
            for work in dist.batch_isend_irecv([dist.P2POp(op, make(op), peer) for op in (dist.isend, dist.irecv)]):
                work.wait()
        return torch.accelerator.memory_reserved() - before

    def main():
        buffers = {dist.isend: ones(256), dist.irecv: ones(256)}
        return reserved_by(lambda _: ones(256)), reserved_by(buffers.get)

    assert on_accelerator(2, main) == [(8 * 1024, 0)] * 2


def test_float32_products_lose_digits_under_tf32(on_accelerator):
    def main():
        x = ones(2, 2) + 2**-12
        with tf32():
            rough = float((x @ ones(2, 2))[0, 0])
        return rough, float((x @ ones(2, 2))[0, 0])

    assert on_accelerator(2, main) == [(2, 2 + 2**-11)] * 2


def test_atomic_additions_round_in_any_order(on_accelerator):
    def main():
        x, rows = torch.randn(500).to("sim"), torch.zeros(500, dtype=torch.long, device="sim")
        return len({float(ones(1).index_add_(0, rows, x)) for _ in range(20)}), len({float(x.sum()) for _ in range(20)})

    for atomic, ordered in on_accelerator(2, main):
        assert atomic > ordered == 1


def test_attentions_workspace_is_as_if_every_document_were_the_longest(on_accelerator):
    def workspace(lengths):
        spans, x = Spans([range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]), ones(sum(lengths), 1, 16)
        given = Blocks(spans, spans, True, None), Softmax(1)
        out, lse, state = Efficient()._forward(x, x, x, *given)
        gc.collect()  # or an earlier test's tensors may be freed meanwhile
        torch.accelerator.reset_peak_memory_stats()
        Efficient()._backward(x, (x, x, x), out, lse, *given, state)
        return (torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated()) / x.nbytes

    uneven, even = on_accelerator(2, lambda: (workspace([512, *[8] * 16]), workspace([64] * 10)))[0]
    assert uneven > 17 * 512 / 640 > even


def test_calls_in_another_order_are_caught_even_on_different_groups(on_accelerator):
    def main():
        groups = [dist.new_group(), dist.new_group()][:: 1 if dist.get_rank() else -1]
        for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in groups]:
            with pytest.raises(dist.DistBackendError, match="calls out of order"):
                work.wait()

    on_accelerator(2, main)


def test_two_ranks_on_one_device_are_refused(on_accelerator):
    def main():
        with patch.dict(os.environ, SIMULATED_VISIBLE_DEVICES="0,0"):
            with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
                dist.new_group()
            os.environ["NCCL_HOSTID"] = str(dist.get_rank())
            dist.new_group()

    on_accelerator(2, main)


def test_a_rank_that_skips_the_making_of_a_group_is_caught(on_accelerator):
    def main():
        with pytest.raises(dist.DistBackendError, match=r"calls out of order: .* at new_group"):
            dist.all_reduce(ones()) if dist.get_rank() else dist.new_group([0])

    on_accelerator(2, main)
    on_accelerator.close()  # their counts of groups differ now
