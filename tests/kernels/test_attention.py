"""The attention kernels against a direct statement of attention."""

import inspect
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.kernels.attention import choice, cpu, flex, products, tiled
from shardwright.kernels.attention.cpu import Cpu
from shardwright.kernels.attention.cuda import Efficient, Flash
from shardwright.kernels.attention.geometry import Blocks, Spans
from shardwright.kernels.attention.tiled import Softmax, Tiled
from shardwright.parallel.sequence.ring import attend
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import accelerators
from tests.support.attention import allowed_pairs, alone, assert_exact
from tests.support.equal import assert_close

ON_CPU = choice.Demands(torch.device("cpu"), torch.float32, 16, causal=True, windowed=True)
KINDS = [(Flash, torch.bfloat16, True), (Flash, torch.bfloat16, False), (Efficient, torch.float32, False)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 5), st.none() | st.integers(1, 30))
def test_the_rings_blocks_cover_each_allowed_pair_once_and_none_is_wholly_masked(lengths, ranks, window):
    zigzag, covered = Zigzag(lengths, ranks), torch.zeros(sum(lengths), sum(lengths), dtype=torch.long)
    for rank in range(ranks):
        for source in range(ranks):
            for blocks in zigzag.blocks(rank, source, window):
                for queries, keys in zip(blocks.queries.runs, blocks.keys.runs, strict=True):
                    behind = torch.arange(len(queries))[:, None] - torch.arange(len(keys))
                    seen = ((behind >= 0) | (not blocks.causal)) & (
                        behind <= (1000 if blocks.reach is None else blocks.reach)
                    )
                    assert seen.any(1).all()
                    assert len(queries) == len(keys) or (not blocks.causal and blocks.reach is None)
                    rows, columns = (
                        torch.tensor(zigzag.tokens(rank)[queries]),
                        torch.tensor(zigzag.tokens(source)[keys]),
                    )
                    covered[rows[:, None], columns] += seen
    assert torch.equal(covered, allowed_pairs(lengths, window).long())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 30))
def test_chunked_blocks_cover_each_allowed_pair_once(lengths, ranks, chunk):
    zigzag, covered = Zigzag(lengths, ranks), torch.zeros(sum(lengths), sum(lengths), dtype=torch.long)
    for rank, source in product(range(ranks), repeat=2):
        for blocks in zigzag.blocks(rank, source, None, chunk):
            for queries, keys in zip(blocks.queries.runs, blocks.keys.runs, strict=True):
                seen = torch.ones(len(queries), len(keys), dtype=torch.long)
                rows, columns = torch.tensor(zigzag.tokens(rank)[queries]), torch.tensor(zigzag.tokens(source)[keys])
                covered[rows[:, None], columns] += seen.tril() if blocks.causal else seen
    stretch = torch.cat([torch.arange(length) // chunk for length in lengths])
    assert torch.equal(covered, (allowed_pairs(lengths, None) & (stretch[:, None] == stretch)).long())


def test_zigzag_gives_every_rank_the_same_causal_work():
    zigzag = Zigzag([640, 64], 4)
    positions = torch.cat([torch.arange(640), torch.arange(64)])
    assert len({int(positions[zigzag.tokens(rank)].sum()) for rank in range(4)}) == 1


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 5, 300])
def test_attention_and_its_gradients_are_exact(monkeypatch, window, softcap):
    monkeypatch.setitem(tiled.TILE_SCORES, "cpu", 1 << 16)
    assert_exact("cpu", torch.float64, 1e-12, window, softcap)


def test_the_backward_repeats_the_forwards_dropout():
    inputs = [torch.randn(20, heads, 4, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    ring = alone([15, 5], 6, Softmax(0.5, dropout=0.3), seed=1)
    assert torch.autograd.gradcheck(lambda q, k, v: attend(q, k, v, None, ring), inputs, fast_mode=True)
    kept = attend(
        torch.zeros(2000, 2, 4),
        torch.zeros(2000, 1, 4),
        torch.ones(2000, 1, 4),
        None,
        alone([1] * 2000, None, Softmax(1, dropout=0.3), 1),
    )
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.03)
    assert kept.mean() == pytest.approx(1, abs=0.05)


class MetaKernels(TorchDispatchMode):
    """The operator's schema has checked a call by now. torch 2.13's meta kernel for this one lacks `out`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._efficient_attention_backward.default:
            assert args[5].shape == args[0].shape
            kernel = torch._meta_registrations.meta__efficient_attention_backward
            if "out" not in inspect.signature(kernel).parameters:
                return kernel(*args[:5], *args[6:], **kwargs)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kind", "dtype", "windowed"), KINDS)
def test_the_cuda_calls_fit_torchs_meta_kernels(kind, dtype, windowed, causal):
    queries = Spans([range(70), range(70, 79)])
    blocks = Blocks(
        queries, queries if causal or windowed else Spans([range(20), range(20, 25)]), causal, 3 if windowed else None
    )
    q = torch.empty(79, 6, 64, dtype=dtype, device="meta")
    k = v = torch.empty(blocks.keys.offsets[-1], 2, 64, dtype=dtype, device="meta")
    out, lse, state = kind().forward(q, k, v, blocks, Softmax(0.1))
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, dtype, (79, 6), torch.float32)
    with MetaKernels():
        grads = kind().backward(out, (q, k, v), out, lse, blocks, Softmax(0.1), state)
    assert [x.shape for x in grads] == [q.shape, k.shape, v.shape]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("causal", "windowed"), [(True, False), (True, True), (False, True), (False, False)])
def test_the_flex_calls_fit_torchs_own_flex_attention(monkeypatch, causal, windowed):
    """Uncompiled, in which form it has a backward on the CPU too."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    plain = accelerators.Accelerator(flex_attention=lambda: flex_attention.flex_attention)
    monkeypatch.setitem(accelerators.KNOWN, "cpu", plain)
    assert choice.disagreement(flex.Flex(), replace(ON_CPU, causal=causal, windowed=windowed, capped=True)) < 1e-5


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=4), st.none() | st.integers(1, 400))
def test_the_block_mask_is_the_one_that_torch_makes_from_every_pair(lengths, window):
    (blocks,) = Zigzag(lengths, 1).blocks(0, 0, window)
    ours = flex.block_mask(blocks, torch.device("cpu"))
    seen = torch.nn.functional.pad(allowed_pairs(lengths, window), [0, ours.seq_lengths[0] - sum(lengths)] * 2)
    theirs = flex_attention.create_block_mask(lambda b, h, q, k: seen[q, k], 1, 1, *ours.seq_lengths, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name


def test_a_kernel_that_is_wrong_fails_its_self_test_aloud(caplog):
    class Blind(Tiled):
        def forward(self, q, k, v, blocks, softmax):
            return super().forward(q, k, v, Blocks(blocks.queries, blocks.keys, blocks.causal, None), softmax)

    assert choice.proven(Cpu, ON_CPU)
    assert not choice.proven(Blind, ON_CPU)
    assert "Blind attention failed its self-test" in caplog.text


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])  # the result's last bit
def test_attention_from_onednns_products_is_the_tiled_kernels(monkeypatch, causal, dtype, bound):
    monkeypatch.setattr(products, "QUERIES", 8)
    monkeypatch.setattr(products, "KEYS", 16)
    demands = replace(ON_CPU, causal=causal, windowed=False, dtype=dtype)
    assert choice.disagreement(products.Products(), demands) < bound


@pytest.mark.parametrize("length", [256, 383, 1100, cpu.LONGEST_HALVED])
def test_a_causal_document_in_halves_equals_it_whole(length):
    rows, generator = Spans([range(9), range(9, 9 + length)]), torch.Generator().manual_seed(0)
    q, grad, k, v = (torch.randn(9 + length, heads, 8, generator=generator) for heads in (4, 4, 2, 2))
    blocks, softmax, found = Blocks(rows, rows, True, None), Softmax(0.5), []
    assert cpu.is_halved(q[9:], True)
    for kernel in (Cpu(), Tiled()):
        out, lse, state = kernel.forward(q, k, v, blocks, softmax)
        whole = out * 0.5, lse + 0.7  # as under a ring
        found.append([out, lse, *kernel.backward(grad, (q, k, v), *whole, blocks, softmax, state)])
    for index, (ours, expected) in enumerate(zip(*found, strict=True)):
        assert_close(ours, expected, f"result {index}")


def test_the_halves_hold_each_pair_of_a_query_and_an_earlier_key_once():
    for length in range(2 * cpu.HALF, cpu.LONGEST_HALVED + 1, 61):
        seen = torch.zeros(length, length)
        for rows, keys in cpu.halves(slice(0, length)):
            assert rows == keys or seen[rows, rows].diagonal().all(), "there is nothing yet to merge into"
            piece = torch.ones_like(seen[rows, keys])
            seen[rows, keys] += piece.tril() if rows == keys else piece
        assert torch.equal(seen, torch.ones_like(seen).tril())
