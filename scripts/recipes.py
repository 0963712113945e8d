"""python -m scripts.recipes [--peer] RECIPE ...: runs llm-compressor's recipes on a tiny Llama, for plain transformers.

With --peer, llm-compressor runs each as well. Its tensors' names, shapes and types, and its schemes, must be ours.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import shardwright as sw
from benchmarks import harness
from tests.jobs.quantize.test_quantize import rows, tensors
from tests.support import oracle, tiny
from tests.support.equal import assert_close

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 32, "num_hidden_layers": 2, "attention_bias": False, "mlp_bias": False}
MEANING = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic")


def outline(folder):
    """What a loader goes by. We never quantize the head, and the peer does unless it is ignored."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    parts = [
        (key, group.get(key)) for group in config["config_groups"].values() for key in ("weights", "input_activations")
    ]
    parts.append(("cache", config.get("kv_cache_scheme")))
    schemes = {repr((key, [part.get(name) for name in MEANING])) for key, part in parts if part}
    return {
        config["format"],
        *schemes,
        *(f"{key} {list(x.shape)} {x.dtype}" for key, x in tensors(folder).items() if "lm_head" not in key),
    }


def verdict(file, scratch):
    out, theirs = scratch / "ours" / file.stem, scratch / "theirs" / file.stem
    try:
        report = sw.quantize(
            scratch / "model", rows(12), out=out, recipe=file, samples=8, held_out=4, shuffle=False, dtype="float32"
        )
    except sw.ShardwrightError as error:
        return f"refused: {str(error).removeprefix(f'{file}: ')}"
    kl = oracle.divergence(oracle.load(scratch / "model"), oracle.load_decoded(out), tiny.ids(12, 32)[8:])
    if report.samples:  # or others are held out
        assert_close(report.kl, kl, "KL", tolerance=0.02, floor=0)
    found = f"{report.scheme} by {report.method}, with a KL of {kl:.1e}"
    if not (theirs / "config.json").exists():
        return found + ("; the peer fails" if theirs.parent.exists() else "")
    ours, expected = outline(out), outline(theirs)
    assert ours == expected, f"we have {sorted(ours - expected)[:3]}, and the peer has {sorted(expected - ours)[:3]}"
    return f"{found}; stored as the peer stores it"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", type=Path)
    parser.add_argument("--peer", action="store_true")
    asked, failed = parser.parse_args(), False
    transformers.logging.disable_progress_bar()
    logging.getLogger("shardwright").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        tiny.model(**SIZES, tie_word_embeddings=False).save_pretrained((scratch := Path(name)) / "model")
        if asked.peer:
            script = harness.peer_python("llmcompressor")[0], harness.PEERS / "llm_compressor_recipes.py"
            subprocess.run([*script, scratch / "model", scratch / "theirs", harness.SMOL, *asked.recipes], check=True)
        for file in asked.recipes:
            try:
                found = verdict(file, scratch)
            except Exception as error:
                found, failed = f"FAILED: {type(error).__name__}: {str(error)[-600:]}", True
            print(f"{file.stem}: {found}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
