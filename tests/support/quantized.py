"""Stores a checkpoint in each quantized format, and beside it what that format's own library dequantizes it to."""

import json
import logging
import runpy
import shutil
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file


@cache
def _oracle(file):
    if not (path := Path(sys.prefix, "oracles", file)).exists():
        pytest.skip("make install fetches this library")
    logging.getLogger("<run_path>").setLevel(logging.ERROR)
    return runpy.run_path(str(path))


def _blocks(weight, rows, columns):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def block_fp8(weight, size=16):
    """transformers dequantizes only whole blocks, so a short one is padded for it."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks, mine = _blocks(weight, size, size), tuple(map(slice, weight.shape))
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes[mine], "weight_scale_inv": scales}, values[mine]


@torch.compiler.set_stance("force_eager")
def compressed(preset, weight, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = _scheme(preset, **arguments)
    args, (rows, columns) = scheme.weights, weight.shape
    sizes = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    blocks = _blocks(weight, *sizes.get(args.strategy, (1, args.group_size)))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.amin().view(1), weight.amax().view(1))
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = (x.flatten() if args.strategy == "tensor" else x for x in found)
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    stored = compressor.compress(state, scheme)
    inputs = {"FP8": "input_scale", "NVFP4": "input_global_scale"}  # which these presets calibrate, and so store
    calibrated = {inputs[preset]: torch.ones(1)} if preset in inputs else {}
    return stored | calibrated, compressor.decompress(stored, scheme)["weight"]


def _scheme(preset, **arguments):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=arguments)
    return scheme


def _compressed_format(preset, **arguments):
    def config():
        from compressed_tensors.compressors.format import infer_module_format

        scheme = _scheme(preset, **arguments)
        groups, kind = {"group_0": scheme.model_dump(mode="json")}, infer_module_format(torch.nn.Linear, scheme).value
        return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups, "ignore": ["lm_head"]}

    return partial(compressed, preset, **arguments), config


def modelopt_fp8(weight):
    """ModelOpt's keys round compressed-tensors' numbers, which are the same."""
    stored, values = compressed("FP8", weight)
    return {
        "weight": stored["weight"],
        "weight_scale": stored["weight_scale"][0],
        "input_scale": torch.ones(()),
    }, values


def modelopt_nvfp4(weight):
    stored, values = compressed("NVFP4A16", weight)
    second = 1 / stored["weight_global_scale"][0]
    return {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "weight_scale_2": second}, values


def gptq(weight, bits, scattered=False, version=1):
    (rows, columns), generator = weight.shape, torch.Generator().manual_seed(0)
    layer = _oracle("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"](bits, 32, columns, rows, False)
    groups = (torch.randperm(columns, generator=generator) if scattered else torch.arange(columns)).int() // 32
    scales = weight[:, groups.argsort()].unflatten(1, (-1, 32)).abs().amax(2) / ((1 << bits - 1) - 1.5)
    zeros = (1 << bits - 1) - torch.randint(2, scales.shape, generator=generator).float()
    source = torch.nn.Linear(columns, rows, bias=False)
    source.weight.data = weight
    layer.pack(source, scales, zeros.clone(), groups)
    stored, values = dict(layer.state_dict()), layer(torch.eye(columns)).T
    if version == 2:  # which stores each zero point as it is
        stored["qzeros"] = stored["qzeros"] + 0x11111111
    return stored, values


def awq(weight):
    """Any words are a valid weight."""
    (rows, columns), generator = weight.shape, torch.Generator().manual_seed(weight.numel())
    words = [
        torch.randint(-(2**31), 2**31, (n, rows // 8), generator=generator).int() for n in (columns, columns // 32)
    ]
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(2).T / 12).half()
    values = _oracle("awq/utils/packing_utils.py")["dequantize_gemm"](*words, scales.float(), 4, 32)
    return {"qweight": words[0], "qzeros": words[1], "scales": scales}, values.T


@torch.compiler.set_stance("force_eager")
def bitsandbytes(weight, kind="nf4", nested=False):
    from bitsandbytes import functional

    if kind == "int8":
        codes, peaks, _ = functional.int8_vectorwise_quant(weight.half())
        stored = {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}
        return stored, functional.int8_vectorwise_dequant(codes, peaks)
    codes, state = functional.quantize_4bit(weight.contiguous(), None, None, 64, nested, kind)
    stored = {f"weight.{key}": x for key, x in state.as_dict(packed=True).items()}
    return {"weight": codes} | stored, functional.dequantize_4bit(codes, state)


def mxfp4(weight):
    """For gpt-oss's stacked experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shape, generator = (len(weight), weight.shape[2], weight.shape[1] // 32), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


_GPTQ = {"quant_method": "gptq", "group_size": 32}
FORMATS = {
    "block fp8": (block_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    "modelopt fp8": (modelopt_fp8, None),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    **{
        name: _compressed_format(name) for name in ("FP8", "FP8_DYNAMIC", "W8A8", "NVFP4", "MXFP4", "MXFP6A16", "MXFP8")
    },
    "FP8_BLOCK": _compressed_format("FP8_BLOCK", block_structure=[24, 40]),
    "W4A16_ASYM": _compressed_format("W4A16_ASYM", group_size=32),
    "W3A16": _compressed_format("W4A16", group_size=32, num_bits=3),
    "W8A8 with zeros": _compressed_format("W8A8", symmetric=False),
    "gptq": (partial(gptq, bits=4), _GPTQ),
    "gptq act-order": (partial(gptq, bits=4, scattered=True), _GPTQ),
    "gptq v2": (partial(gptq, bits=4, version=2), _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq 3 bits": (partial(gptq, bits=3), _GPTQ),
    "gptq 8 bits": (partial(gptq, bits=8), _GPTQ),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "group_size": 32}),
    "bitsandbytes nf4": (partial(bitsandbytes, nested=True), {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "bitsandbytes fp4": (partial(bitsandbytes, kind="fp4"), {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "bitsandbytes int8": (partial(bitsandbytes, kind="int8"), {"quant_method": "bitsandbytes", "load_in_8bit": True}),
}


def store(source, out, encode, config):
    """Returns the quantized folder and its plain twin."""
    tensors, folders = load_file(Path(source, "model.safetensors")), (Path(out, "quantized"), Path(out, "plain"))
    stored, plain = dict(tensors), dict(tensors)
    for key, weight in tensors.items():
        is_linear = weight.ndim == 2 and key.endswith(".weight") and not key.endswith(("gate.weight", "router.weight"))
        is_chosen = weight.ndim == 3 and "experts" in key if encode is mxfp4 else is_linear
        if is_chosen and (".layers." in key or ".h." in key) and "embed" not in key and "head" not in key:
            is_turned = ".h." in key  # these libraries make a linear layer of GPT-2's Conv1D
            found, values = encode((weight.T if is_turned else weight).float())
            del stored[key]
            stored |= {key.removesuffix("weight") + name: x for name, x in found.items()}
            plain[key] = (values.T if is_turned else values).to(weight.dtype)
    for folder, contents in zip(folders, (stored, plain), strict=True):
        shutil.copytree(source, folder)
        save_file(
            {key: x.clone().contiguous() for key, x in contents.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    if config:
        declared = {"quantization_config": config() if callable(config) else config}
        (folders[0] / "config.json").write_text(
            json.dumps(json.loads(Path(source, "config.json").read_text()) | declared)
        )
    return folders


def rounded_to_nf4(model):
    """What bitsandbytes makes of the blocks' linear layers and experts, in place."""
    for name, parameter in model.named_parameters():
        is_router = name.endswith(("gate.weight", "router.weight"))
        if (".layers." in name or ".h." in name) and parameter.ndim > 1 and not (is_router or "bias" in name):
            matrices = parameter.data.mT if ".h." in name else parameter.data
            for matrix in matrices.view(-1, *matrices.shape[-2:]) if "conv1d" not in name else ():
                matrix.copy_(bitsandbytes(matrix)[1])
    return model
