"""Takes published configs through every job: python -m scripts.published [--plan] CONFIG.json ...

Each is built tiny, stored in the format and with the keys that it declares, trained for two steps on two ranks with and
without QLoRA, reopened by plain transformers and peft, and quantized. With --plan, the real config is planned instead.
"""

import argparse
import copy
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright as sw
from scripts import shrink, sweep
from tests.support import cli, oracle, quantized, tiny
from tests.support.equal import assert_close
from tests.support.pool import Pools


def tensors_of(folder):
    return {key: x.clone() for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def stored(file, scratch):
    """The tiny checkpoint, and its dequantized twin."""
    declared = json.loads(file.read_text())
    values = transformers.AutoConfig.from_pretrained(file).to_dict()
    scheme, (family,) = values.pop("quantization_config", None), values["architectures"]
    values.pop("auto_map", None)
    whole_blocks = {"intermediate_size": 96} if (scheme or {}).get("quant_method") == "mxfp4" else {}
    ways = [(unequal, small | whole_blocks) for unequal, small in shrink.configs(values["model_type"], values)]
    model = sweep.build(family if family in sweep.WITH_TOWERS else values["model_type"], ways)[0]
    model.bfloat16().save_pretrained(source := scratch / "source")
    tensors, text = tensors_of(source), declared.get("text_config", declared)
    if text.get("mtp_num_hidden_layers"):
        tensors["mtp.fc.weight"] = torch.randn(64, 128).bfloat16()
    if text.get("num_nextn_predict_layers"):  # the draft head is stored as one more layer
        last, depth = f".layers.{shrink.LAYERS - 1}.", f".layers.{shrink.LAYERS}."
        tensors |= {key.replace(last, depth): x.clone() for key, x in tensors.items() if last in key}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    name = {"fp8": "block fp8", "mxfp4": "mxfp4"}[scheme["quant_method"]] if scheme else None
    name = name or ("modelopt fp8" if "FP8" in file.stem else None)  # only its tensors say so
    return quantized.store(source, scratch, *quantized.FORMATS[name]) if name else (source, source)


def trained(folder, out, **options):
    return sw.train(folder, "random", out=out, length=16, batch_size=2, steps=2, learning_rate=1e-2, **options).losses


def through_every_job(file, pools, scratch):
    folder, plain = stored(file, scratch)
    before, original, batch = tensors_of(plain), oracle.load(plain), tiny.plain(1, 12)
    ours, theirs = (sw.logits(sw.load(one, dtype="bfloat16"), batch) for one in (folder, plain))
    assert torch.equal(ours, theirs), "it is not its dequantized twin"
    pools(2, trained, folder, scratch / "full")
    after, (model, report) = tensors_of(scratch / "full"), oracle.load(scratch / "full", output_loading_info=True)
    assert type(model) is type(original) and not report["missing_keys"], report
    assert {key: x.dtype for key, x in after.items()} == {key: x.dtype for key, x in before.items()}, "the keys differ"
    draft = f".layers.{original.config.get_text_config().num_hidden_layers}."
    idle = [key for key in before if any(word in key for word in ("vis", "mtp.", "projector", draft))]
    assert all(torch.equal(before[key], after[key]) for key in idle), "a carried tensor has changed"
    assert not torch.equal(model(**batch).logits, original(**batch).logits), "the steps changed nothing"

    pools(2, trained, folder, scratch / "adapter", qlora=True, lora=2)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(original), scratch / "adapter")
    ours = sw.logits(sw.load(plain, dtype="float32", adapter=scratch / "adapter"), batch)
    assert_close(ours, adapted(**batch).logits, "the adapter's logits")
    found = f"trained, with {len(idle)} tensors carried, and adapted"
    try:
        scheme = "MXFP4A16" if original.config.model_type == "gpt_oss" else "W8A16"
        options = {"samples": 4, "length": 32, "scheme": scheme, "dtype": "float32"}
        is_plain = sw.quantize(folder, "random", out=scratch / "small", **options).loads_in_transformers
    except sw.ShardwrightError as error:
        return f"{found}; quantize refused: {error}"
    if not is_plain:
        sw.save(sw.load(scratch / "small"), scratch / "small")
    small, report = oracle.load(scratch / "small", output_loading_info=True)
    assert type(small) is type(original) and not report["missing_keys"], report
    assert all(torch.equal(before[key], tensors_of(scratch / "small")[key]) for key in idle[:: 1 + len(idle) // 9])
    return f"{found}; quantized with a KL of {oracle.divergence(original, small, batch['input_ids']):.1e}"


def planned(file, *options):
    config, began = transformers.AutoConfig.from_pretrained(file), time.monotonic()
    report = cli.report("plan", file, "--ranks", 256, "--hardware", "h100", *options)
    seconds, best = time.monotonic() - began, report["candidates"][0]
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        count = getattr(transformers, config.architectures[0])(config).num_parameters()
    assert report["parameters"] == count, f"{report['parameters']} parameters, and transformers has {count}"
    facts = f"{best['layout']}, {best['peak_memory_bytes'] / 1e9:.1f} GB, {'' if best['confirmed'] else 'not '}dry-run"
    return f"{seconds:.0f} s, {count:,} parameters, {facts}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--plan", action="store_true")
    (asked, options), pools, failed = parser.parse_known_args(), Pools(), False
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for file in asked.configs:
        if json.loads(file.read_text())["model_type"] not in transformers.CONFIG_MAPPING:
            print(f"{file.stem}: transformers cannot build it", flush=True)
            continue
        try:
            with tempfile.TemporaryDirectory() as scratch:
                found = planned(file, *options) if asked.plan else through_every_job(file, pools, Path(scratch))
        except Exception as error:
            found, failed = f"FAILED: {type(error).__name__}: {str(error)[-1500:]}", True
        print(f"{file.stem}: {found}", flush=True)
    pools.close()
    return failed


if __name__ == "__main__":
    sys.exit(main())
