"""Each fused function in each of its forms: at sizes that no tile divides, and at those of published models."""

from itertools import product

import torch

from shardwright.formats.encoding import DECODING, Encoding
from shardwright.kernels.attention.merge import MERGE
from shardwright.kernels.attention.paged import PAGED
from shardwright.kernels.attention.tiled import Softmax
from shardwright.kernels.convolution import CONVOLUTION
from shardwright.kernels.criteria import CROSS_ENTROPY, IDENTITY, KL_DIVERGENCE, LogitTransform
from shardwright.kernels.gated import ACTIVATIONS, GATED, Gated
from shardwright.kernels.norm import GATES, RMS_NORM, Norm
from shardwright.kernels.rotary import ROTARY

PLAIN, ZERO_CENTRED = Norm(1e-5), Norm(1e-6, 1)
SWIGLU, GEGLU, GPT_OSS = Gated(), Gated(*ACTIVATIONS[1]), Gated(1.702, 0.0, 7.0, 1.0, True)
CAPPED, SCALED = LogitTransform(1.0, 30.0), LogitTransform(0.125)


def encodings(columns):
    return [
        Encoding("nf4", columns, 64, torch.float32),
        Encoding("nf4", columns, 64, torch.bfloat16),
        Encoding("fp4", columns, 32, torch.float8_e8m0fnu),
        Encoding("fp4", columns, 16, torch.float8_e4m3fn, "div"),
        Encoding("fp8", columns, 128, torch.float32),
        Encoding("fp8", columns, columns, torch.bfloat16, "mul"),
        Encoding("int4_asym", columns, 24, torch.float16),
        Encoding("int8", columns, 128, torch.float16, order=tuple(column * 7 % 3 for column in range(columns))),
    ]


AWKWARD = [
    *((RMS_NORM, form, width, True) for form, width in [(PLAIN, 37), (ZERO_CENTRED, 300), (PLAIN, 2500), (PLAIN, 3)]),
    *((RMS_NORM, Norm(1e-5, 0, gate), 300, True) for gate in GATES),
    (RMS_NORM, PLAIN, 37, False),
    *((GATED, form, 53, *flags) for form in (SWIGLU, GEGLU, GPT_OSS) for flags in [(False, False), (True, True)]),
    (GATED, SWIGLU, 2100, True, True),
    *((ROTARY, *sizes) for sizes in [(3, 20, 20), (5, 70, 12), (1, 6, 2), (9, 128, 128)]),
    *((MERGE, *sizes, is_slice) for sizes, is_slice in product([(3, 20), (5, 96)], (False, True))),
    *((PAGED, *sizes, 16, Softmax(0.2, cap)) for *sizes, cap in [(9, 3, 20, None), (2, 2, 8, 1.5), (17, 1, 40, None)]),
    (PAGED, 4, 2, 96, 64, Softmax(0.1)),
    *((CONVOLUTION, *sizes) for sizes in [(70, 4, False, True), (37, 3, True, False), (5, 2, True, True)]),
    *((CROSS_ENTROPY, width, form) for width, form in [(131, IDENTITY), (9001, CAPPED), (4097, SCALED)]),
    *((KL_DIVERGENCE, *given) for given in [(131, IDENTITY, IDENTITY), (9001, CAPPED, SCALED), (4097, SCALED, CAPPED)]),
    *((DECODING, encoding) for columns in (37, 2307) for encoding in encodings(columns)),
]
PUBLISHED = [
    *((RMS_NORM, PLAIN, width, True) for width in (128, 2880, 4096, 7168, 8192)),
    *((RMS_NORM, ZERO_CENTRED, width, True) for width in (256, 2048, 5376)),
    (RMS_NORM, PLAIN, 512, False),
    *((RMS_NORM, Norm(1e-5, 0, gate), width, True) for gate, width in zip(GATES, (128, 128, 4096), strict=True)),
    (GATED, SWIGLU, 14336, False, False),
    (GATED, GEGLU, 21504, False, False),
    (GATED, SWIGLU, 512, True, True),
    (GATED, GPT_OSS, 2880, True, False),
    *((ROTARY, *sizes) for sizes in [(32, 128, 128), (16, 256, 64), (64, 64, 64)]),
    *(
        (PAGED, *sizes, 64, Softmax(0.1))
        for sizes in [(32, 8, 128), (64, 8, 64), (16, 2, 256), (16, 16, 192), (8, 2, 512)]
    ),
    (PAGED, 16, 8, 256, 64, Softmax(0.1, 50.0)),
    (MERGE, 32, 128, True),
    (MERGE, 16, 256, False),
    (CONVOLUTION, 8192, 4, False, True),
    (CONVOLUTION, 6144, 4, True, True),
    *((CROSS_ENTROPY, width, form) for width, form in [(128256, IDENTITY), (262144, CAPPED), (50257, IDENTITY)]),
    (KL_DIVERGENCE, 248320, IDENTITY, IDENTITY),
    (KL_DIVERGENCE, 262144, CAPPED, CAPPED),
    *((DECODING, encoding) for encoding in encodings(4096)),
]


def title(case):
    function, *variant = case
    return f"{function.name} {' '.join(map(str, variant))}"[:110]
