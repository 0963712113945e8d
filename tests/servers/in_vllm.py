"""Runs under vLLM's own Python, which has none of our code: python in_vllm.py TASK REQUEST.json ANSWER."""

import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest.mock import MagicMock


def logprobs(request, answer):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    engine, documents = LLM(**request["engine"]), request["documents"]
    if adapter := request["adapter"] and LoRARequest("adapter", 1, **request["adapter"]):
        assert engine.llm_engine.add_lora(adapter)
    outputs = engine.generate(
        [{"prompt_token_ids": ids} for ids in documents],
        SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False),
        lora_request=adapter,
        use_tqdm=False,
    )
    found = [
        [entry[token].logprob for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]
        for ids, output in zip(documents, outputs, strict=True)
    ]
    answer.write_text(json.dumps(found))


def parameters(request, answer):
    """Stops vLLM once it has read the checkpoint, before a kernel repacks it. So no kernel need exist."""
    from safetensors.torch import save_file
    from vllm import LLM
    from vllm.model_executor.layers.quantization import compressed_tensors
    from vllm.model_executor.model_loader import base_loader

    for found in pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}."):
        try:
            module = importlib.import_module(found.name)
        except ImportError:  # of another platform
            continue
        for name in vars(module).copy():
            if re.fullmatch(r"(choose|init)_\w+_kernel", name):
                setattr(module, name, lambda *_, **__: MagicMock(__name__="no kernel"))
            elif re.fullmatch(r"select_\w+_moe_backend", name):
                setattr(module, name, lambda *_, **__: (MagicMock(), MagicMock()))

    def stop(model, *_):
        save_file({name: p.data.cpu().contiguous() for name, p in model.named_parameters()}, answer)
        sys.exit()

    base_loader.process_weights_after_loading = stop
    LLM(**request["engine"])


def int8_product(request, answer):
    """Whether vLLM's CPU kernel for W8A8 gives the integers' own product. It reads nothing of ours."""
    import torch
    from vllm import _custom_ops as ops
    from vllm.platforms import current_platform

    exact = True
    if current_platform.is_cpu():
        x, weight = torch.randint(-127, 128, (2, 64, 64), dtype=torch.int8, generator=torch.manual_seed(0))
        scales, found = torch.ones(64, 1), torch.empty(64, 64)
        kernel = ops.create_onednn_scaled_mm(weight.t(), scales, found.dtype, True, False)
        ops.onednn_scaled_mm(kernel, x, found, scales, None, None, None)
        exact = torch.equal(found, x.float() @ weight.float().t())
    answer.write_text(json.dumps(exact))


if __name__ == "__main__":
    task, request, answer = sys.argv[1:]
    globals()[task](json.loads(Path(request).read_text()), Path(answer))
