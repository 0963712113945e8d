"""liger_count.py RANKS LENGTH FOLDER ...: counts a step of `fully_shard` with Liger, on fake tensors, and prints JSON.

None of our code is in it. Attention, the delta rule and the short convolution are taken to be one fused kernel each.
"""

import inspect
import json
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from counting import Counting, Kernel, delta_rule
from liger_kernel.ops import fused_linear_cross_entropy as loss
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen
from triton.runtime import JITFunction, autotuner

ranks, length = map(int, sys.argv[1:3])
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
mesh = dist.init_device_mesh("cpu", (ranks,))
running = SimpleNamespace(counting=None)

JITFunction.run = lambda kernel, *args, grid, warmup, **constants: running.counting.triton(kernel, args, constants)
autotuner.Autotuner.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs)
# Liger adds up the head's gradient inside its matmul only on CUDA, which the CPU stands for here.
exec(inspect.getsource(loss.fused_linear_cross_entropy_forward).replace('== "cuda"', '== "cpu"'), vars(loss))
torch.equal = lambda *_: True  # by which it skips scaling its gradients by 1
torch.cuda.get_device_capability = lambda _=None: (9, 0)
AttentionInterface.register("free", lambda _, *qkv, **__: (Kernel.apply(None, "", *qkv[:3]).transpose(1, 2), None))
qwen.torch_chunk_gated_delta_rule = delta_rule
qwen.causal_conv1d_fn = lambda x, weight, *_, **__: Kernel.apply(running.counting, "causal_conv1d", x, weight)

found = []
for folder in sys.argv[3:]:
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="free").train()
    _apply_liger_kernel_to_instance(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with FakeTensorMode(allow_non_fake_inputs=True):
        ids = torch.zeros(1, length, dtype=torch.long)
        model.to_empty(device="cpu")
        with Counting(item=lambda x: length if x.dtype != torch.bool else False) as running.counting:
            model(input_ids=ids, labels=ids).loss.backward()
    found.append({"launches": running.counting.launches, "moved": running.counting.moved})
print(json.dumps({"counts": found}))
