"""What a forked rank has imported before it starts. That is most of the cost of starting one."""

import gc
from importlib import import_module

gc.disable()  # these imports make a million objects and no garbage
FAMILIES = "llama mistral qwen2 qwen3 gemma2 gpt2 mixtral qwen3_moe gpt_oss qwen3_5"
for name in (
    *"pytest peft datasets compressed_tensors torch.distributed.checkpoint tests.support.equal".split(),
    *(f"shardwright.{module}" for module in "api trainer jobs.selftest jobs.export plan.run".split()),
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES.split()),
):
    import_module(name)
gc.freeze()
gc.enable()
