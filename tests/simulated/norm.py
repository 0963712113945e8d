"""CUDA's fused RMSNorm, stated directly."""

import torch

from tests.simulated.attention import _launch, _result


def _forward(x, shape, weight, eps):
    weight = x.new_ones(shape) if weight is None else weight
    assert weight.dtype == x.dtype, "it is fused only for a weight of the input's type"
    x = x.contiguous()  # it must outlive its view on the host
    values, gains = (one.float() for one in _launch("_fused_rms_norm", x, weight))
    scale = values.square().mean(-1, keepdim=True).add(eps).rsqrt()
    return _result(values * scale * gains, x), _result(scale, x, torch.float32)


def _backward(grad, x, shape, scale, weight, wanted):
    grad, x, weight = grad.contiguous(), x.contiguous(), x.new_ones(shape) if weight is None else weight
    tensors = _launch("_fused_rms_norm_backward", grad, x, scale, weight)
    dout, values, scale, gains = (one.float() for one in tensors)
    normed, dnormed = values * scale, dout * gains
    dx = (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * scale
    return _result(dx, x), _result((dout * normed).reshape(-1, len(gains)).sum(0), x)


OPERATORS = {"_fused_rms_norm": _forward, "_fused_rms_norm_backward": _backward}
