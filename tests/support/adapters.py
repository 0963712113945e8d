"""Adapters that peft alone has made, and what it means for ours to equal them."""

import peft
import torch

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_step

ON_CPU = {"is_trainable": True, "torch_device": "cpu"}


def make(base, out, **options):
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    (model := peft.get_peft_model(base, peft.LoraConfig(**options))).save_pretrained(out)
    return model.eval()


def assert_packed_equal(folder, dequantized, adapter, layout, packed, out=None, **options):
    """`dequantized` is a plain folder. With `out`, the adapter and the merge are saved, and reopened."""
    reference = peft.PeftModel.from_pretrained(oracle.load(dequantized), adapter, **ON_CPU).eval()
    model, batch = sw.load(folder, layout, "float32", adapter=adapter, packed=packed, **options), tiny.packed()
    assert any(type(p).__name__ == "LazyTensor" for p in model.parameters())
    expected = assert_step(model, reference, batch, micro_batch_size=1).logits
    assert_close(sw.logits(model, batch), expected, "logits")
    if out is not None:
        sw.save(model, out / "adapter")
        sw.save(model, out / "merged", merge=True)
        again = peft.PeftModel.from_pretrained(oracle.load(dequantized), out / "adapter", **ON_CPU)
        for opened in (again, oracle.load_whole(out / "merged")):
            assert_close(oracle.run(opened, batch).logits, expected, "saved logits")
