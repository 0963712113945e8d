"""Picks the fastest kernel that is exact for a call."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from shardwright.errors import brief
from shardwright.parallel.attention.cuda import Efficient, Flash
from shardwright.parallel.attention.geometry import Blocks, Rows
from shardwright.parallel.attention.kernels import Cpu, Kernel, Softmax, Tiled
from shardwright.parallel.attention.products import Products
from shardwright.runtime import devices
from shardwright.runtime.logs import log


def choose(q: Tensor, blocks: Blocks, softmax: Softmax) -> Kernel:
    if softmax.softcap:
        return Tiled()
    if q.is_meta and devices.kind(q.device) != "cpu" and q.element_size() == 2:
        return Flash()
    if q.device.type in ("cpu", "meta"):
        return Tiled() if softmax.dropout else Products() if Products.suits(q, blocks) else Cpu()
    width = q.shape[-1]
    if q.device.type != "cuda" or width % 8:
        return Tiled()
    kind: Callable[[], Kernel]
    if (
        q.dtype in (torch.bfloat16, torch.float16)
        and width <= 256
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    ):
        kind = Flash
    elif q.dtype != torch.float64 and blocks.reach is None and not softmax.dropout:
        kind = Efficient
    else:
        return Tiled()
    return kind() if _proven(kind, q.device, q.dtype, width, blocks.causal, blocks.reach is not None) else Tiled()


@cache
def _proven(
    kind: Callable[[], Kernel],
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    causal: bool,
    windowed: bool,
) -> bool:
    """Conventions of these private kernels vary by GPU and release, so each is tried before it is trusted."""
    try:
        error = disagreement(kind(), device, dtype, width, causal, windowed)
        problem = None if error < (1e-4 if dtype == torch.float32 else 3e-2) else f"it is off by {error:.1e}"
    except RuntimeError as failure:
        problem = brief(failure)
    if problem:
        log.warning(f"{kind.__name__} attention failed its self-test ({problem}); using the slower, tiled attention")
    return problem is None


def disagreement(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, width: int, causal: bool, windowed: bool
) -> float:
    """The largest relative difference from the tiled kernel, forward and backward, on two small blocks."""
    queries = Rows([range(70), range(70, 79)])
    keys = queries if causal or windowed else Rows([range(20), range(20, 25)])
    blocks, softmax = Blocks(queries, keys, causal, (6 if causal else 0) if windowed else None), Softmax(width**-0.5)
    generator = torch.Generator().manual_seed(0)
    q, grad, k, v = (
        torch.randn(rows.borders[-1], heads, width, generator=generator).to(device, dtype)
        for rows, heads in ((queries, 4), (queries, 4), (keys, 2), (keys, 2))
    )
    results = []
    for one in (kernel, Tiled()):
        out, lse, state = one.forward(q, k, v, blocks, softmax)
        results.append([out, lse, *one.backward(grad, (q, k, v), out, lse, blocks, softmax, state)])
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
