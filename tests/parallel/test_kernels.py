"""The attention kernels against a direct statement of attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.parallel.attention import choice, kernels, products
from shardwright.parallel.attention.cuda import Efficient, Flash
from shardwright.parallel.attention.geometry import Blocks, Rows, Zigzag
from shardwright.parallel.attention.kernels import Cpu, Softmax, Tiled
from shardwright.parallel.ring import Ring, attend
from shardwright.runtime.collectives import Group

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and this machine has none")
KINDS = [(Flash, torch.bfloat16, True), (Flash, torch.bfloat16, False), (Efficient, torch.float32, False)]


def allowed_pairs(lengths, window):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(document))[:, None] - torch.arange(len(document))
    return (document[:, None] == document) & (behind >= 0) & (behind < (window or len(document)))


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


def test_zigzag_gives_every_rank_the_same_causal_work():
    zigzag = Zigzag([640, 64], 4)
    positions = torch.cat([torch.arange(640), torch.arange(64)])
    assert len({int(positions[zigzag.tokens(rank)].sum()) for rank in range(4)}) == 1


def directly(q, k, v, sinks, lengths, window, softcap):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * 0.3
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~allowed_pairs(lengths, window), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, v)


def alone(lengths, window, softmax, seed=None):
    return Ring(Group((0,), 0), Zigzag(lengths, 1), window, softmax, seed)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        pytest.param("cuda", torch.float32, 1e-4, marks=needs_gpu),
        pytest.param("cuda", torch.bfloat16, 3e-2, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 5, 300])
def test_attention_and_its_gradients_are_exact(monkeypatch, device, dtype, tolerance, window, softcap):
    monkeypatch.setitem(kernels.TILE_SCORES, "cpu", 1 << 16)
    lengths, generator = [600, 1, 37], torch.Generator().manual_seed(0)
    shapes = [(638, 4, 16), (638, 2, 16), (638, 2, 16), (4,), (638, 4, 16)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(dtype).double().requires_grad_() for shape in shapes)
    expected = directly(*inputs, lengths, window, softcap)
    ours = attend(*(x.to(device, dtype) for x in inputs), alone(lengths, window, Softmax(0.3, softcap))).cpu().double()
    for a, b in zip(
        (ours, *torch.autograd.grad(ours, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
        strict=True,
    ):
        assert (a - b).norm() <= tolerance * b.norm()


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
    """The operator's schema has checked a call by now. torch's meta kernel for this one lacks the schema's `out`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._efficient_attention_backward.default:
            assert args[5].shape == args[0].shape
            return torch._meta_registrations.meta__efficient_attention_backward(*args[:5], *args[6:], **kwargs)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kind", "dtype", "windowed"), KINDS)
def test_the_cuda_calls_fit_torchs_meta_kernels(kind, dtype, windowed, causal):
    queries = Rows([range(70), range(70, 79)])
    blocks = Blocks(
        queries, queries if causal or windowed else Rows([range(20), range(20, 25)]), causal, 3 if windowed else None
    )
    q = torch.empty(79, 6, 64, dtype=dtype, device="meta")
    k = v = torch.empty(blocks.keys.borders[-1], 2, 64, dtype=dtype, device="meta")
    out, lse, state = kind().forward(q, k, v, blocks, Softmax(0.1))
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, dtype, (79, 6), torch.float32)
    with MetaKernels():
        grads = kind().backward(out, (q, k, v), out, lse, blocks, Softmax(0.1), state)
    assert [x.shape for x in grads] == [q.shape, k.shape, v.shape]


@needs_gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kind", "dtype", "windowed"), KINDS)
def test_the_cuda_kernels_pass_their_self_test(kind, dtype, windowed, causal):
    assert choice._proven(kind, torch.device("cuda"), dtype, 64, causal, windowed)


def test_a_kernel_that_is_wrong_fails_its_self_test_aloud(caplog):
    class Blind(Tiled):
        def forward(self, q, k, v, blocks, softmax):
            return super().forward(q, k, v, Blocks(blocks.queries, blocks.keys, blocks.causal, None), softmax)

    assert choice._proven(Cpu, torch.device("cpu"), torch.float32, 16, True, True)
    assert not choice._proven(Blind, torch.device("cpu"), torch.float32, 16, True, True)
    assert "Blind attention failed its self-test" in caplog.text


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("causal", [True, False])
def test_attention_from_onednns_products_is_the_tiled_kernels(monkeypatch, causal):
    monkeypatch.setattr(products, "QUERIES", 8)
    monkeypatch.setattr(products, "KEYS", 16)
    assert choice.disagreement(products.Products(), torch.device("cpu"), torch.float32, 16, causal, False) < 1e-5
