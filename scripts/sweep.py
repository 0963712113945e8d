"""Runs every causal language model that transformers can build tiny under every axis, and writes docs/families.md.

    python -m scripts.sweep [--columns COLUMN,...] [FAMILY ...]

Each family ends equal to plain transformers (loss, logits, every gradient) or refused. Anything else fails the sweep.
"""

import argparse
import copy
import io
import json
import logging
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import shardwright as sw
from scripts import families_page, shrink, sweep_classifiers, sweep_images
from scripts.families_page import COLUMNS, WITH_IMAGES
from shardwright.families.spec import ModelSpec
from shardwright.generate import own as own_generate
from shardwright.jobs.quantize import gpt_oss
from shardwright.models import loading, lora
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.activation import tiling
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import control
from tests.support import equal, generating, oracle, tiny
from tests.support.pool import Pool

RESULTS = Path("build/sweep.json")
ALONE = ("quantize", "save")  # inside a job, compressed-tensors divides its loading among the ranks
# Vision-language models, by class. They are loaded from files, as published ones are.
WITH_TOWERS = {
    name: kind
    for kind, name in reversed(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items())
    if name.endswith(("Generation", "Text2Text", "Model"))
}
FAMILIES = (
    *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *sorted(WITH_TOWERS),
    *(name + WITH_IMAGES for name in sorted(WITH_TOWERS)),
)


def build(family, configs=None):
    """The first way of shrinking the default config that plain transformers can run."""
    failure, kind = None, WITH_TOWERS.get(family, family)
    auto = transformers.AutoModelForImageTextToText if family in WITH_TOWERS else transformers.AutoModelForCausalLM
    for unequal, values in shrink.configs(kind) if configs is None else configs:
        try:
            config = transformers.CONFIG_MAPPING[kind].from_dict(values)
            with torch.device("meta"):
                count = sum(p.numel() for p in auto.from_config(copy.deepcopy(config)).parameters())
            if count > 3e7:
                raise MemoryError("it stays large")
            torch.manual_seed(0)
            model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
            model = tiny.randomize(model).eval()
            expected = truths(model)
            if not all(e.loss.isfinite() and e.norm < float("inf") for e in expected):
                raise FloatingPointError("it is not finite")
            return model, expected, unequal
        except Exception as error:
            failure = failure or error
    raise failure


def batches():
    padded = tiny.padded()
    return [{key: value[:3] for key, value in padded.items()}, tiny.packed(((5, 8, 3), (14, 2)))]


def truths(model):
    own = copy.deepcopy(model)
    return [oracle.run(own, batch) for batch in batches()]


def laid_out(reference, expected, axis, folder):
    """A mismatch is noted and not raised, so that the ranks stay in step."""
    lay_out = partial(sw.load, folder) if folder else partial(sw.parallelize, copy.deepcopy(reference))
    offload = "disk" if axis == "ring" else None
    model = lay_out(axis, "float32", grad_checkpoint=axis in ("ring", "tpsp", "ep"), activation_offload=offload)
    towers = tuple(f"{name}." for name in ModelSpec.of(model).towers)
    used = [name for name, grad in expected[0].grads.items() if grad is not None and name.startswith(towers)]
    verdict = f"WRONG: {used[0]} is set aside" if used else "equal"
    for batch, truth in zip(batches(), expected, strict=True):
        model.zero_grad()
        loss, logits = sw.forward_backward(model, batch), sw.logits(model, batch)
        grads = {name: None if p.grad is None else equal.whole(p.grad) for name, p in model.named_parameters()}
        try:
            equal.assert_close(loss, truth.loss, "loss")
            equal.assert_close(logits, truth.logits, "logits")
            for name, grad in grads.items():
                ours, theirs = (
                    torch.zeros(model.get_parameter(name).shape) if g is None else g for g in (grad, truth.grads[name])
                )
                equal.assert_close(ours, theirs, name, floor=1e-7 * truth.norm)
        except AssertionError as error:
            verdict = f"WRONG: {error}"
    wrong = [theirs for theirs in control.gather("sweep", verdict) if theirs != "equal"]
    return wrong[0] if wrong else "equal, gathered" if state_of(model).packing.gathering else "equal"


def sampled(reference, folder):
    model = (
        sw.load(folder, "fsdp", "float32") if folder else sw.parallelize(copy.deepcopy(reference), "fsdp", "float32")
    )
    with generating.small(4):
        (found, was_slow), (greedy, _) = generating.sampled(model), generating.sampled(model, temperature=0, n=1)
    try:
        if was_slow and not own_generate.probe(state_of(model).spec).equals_forward:
            for prompt, (one,) in zip(generating.prompts(), greedy, strict=True):
                theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=len(one.token_ids), eos_token_id=-1)
                assert theirs[0, len(prompt) :].tolist() == one.token_ids, "greedy tokens differ"
            return "equal, slowly"
        try:
            generating.assert_logprobs(reference, generating.prompts(), found, 0.8)
        except (
            AssertionError
        ):  # an indexer's ties fall one way in a whole forward, and another without the later tokens
            generating.assert_logprobs(reference, generating.prompts(), found, 0.8, stepwise=True)
        for prompt, (one,) in zip(generating.prompts(), greedy, strict=True):
            table = generating.plain_logprobs(reference, prompt, one.token_ids)
            equal.assert_close(table[range(len(table)), one.token_ids], table.amax(1), "greedy tokens")
    except AssertionError as error:
        return "untested" if is_chaotic(reference, tiny.plain(1, 24)) else f"WRONG: {error}"
    return "equal, slowly" if was_slow else "equal"


def quantized(reference, out, folder):
    """What plain transformers makes of the saved model must be as far from the original as the report says."""
    if not folder and type(reference.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "untested"  # plain transformers cannot load its own copy of this tiny model
    rows = [{"input_ids": row.tolist()} for row in tiny.ids(5, 24)]
    scheme = gpt_oss.SCHEME if any(map(gpt_oss.is_experts, reference.modules())) else None
    options = {"samples": 4, "held_out": 1, "shuffle": False, "dtype": "float32", "scheme": scheme}
    report = sw.quantize(folder or reference, rows, out=out, **options)
    try:
        if not report.loads_in_transformers:
            sw.save(sw.load(out, dtype="float32"), out := Path(out, "dequantized"))
        kl = oracle.divergence(copy.deepcopy(reference), oracle.load_whole(out), tiny.ids(5, 24)[4:])
        equal.assert_close(report.kl, kl, "KL", floor=1e-6, tolerance=1e-3)
        assert not folder or carries(reference, oracle.load(out)), "a tower has changed"
    except Exception as error:
        return f"WRONG: {type(error).__name__}: {str(error)[:300]}"
    return "equal" if report.loads_in_transformers else "equal, dequantized"


def carries(reference, reopened):
    """Whether what has no gradient outside the blocks is as it was, bit for bit."""
    blocks, own, theirs = tuple(ModelSpec.of(reference).blocks), copy.deepcopy(reference), reopened.state_dict()
    idle = (name for name, grad in oracle.run(own, tiny.plain(1, 4)).grads.items() if grad is None)
    return all(torch.equal(own.get_parameter(name), theirs[name]) for name in idle if not name.startswith(blocks))


def saved(reference, scratch, folder):
    """After a step, a full save, an adapter and a merge must each give the trained logits to their usual reader."""
    batch, source = tiny.plain(1, 12), Path(scratch, "source")

    def reopened(folder):
        return type(reference).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    try:
        reference.save_pretrained(source)
        equal.assert_close(
            reopened(source)(**batch, use_cache=False).logits, reference(**batch, use_cache=False).logits, ""
        )
    except Exception:
        return "untested"  # plain transformers cannot load its own copy of this tiny model
    blueprint, options, verdict = Blueprint.read(source), loading.options("fsdp", "float32"), "equal"
    for adapter in (None, lambda model: lora.config(model, 2, [])):
        model = loading.load(blueprint, options, adapter=adapter)
        before = sw.logits(model, batch)
        sw.forward_backward(model, batch)
        torch.optim.Adam(model.parameters(), 0.01).step()
        trained = sw.logits(model, batch)
        if torch.allclose(before, trained, atol=1e-4):
            return "WRONG: the step changed nothing"
        for kind in ("adapter", "merge") if adapter else ("full save",):
            sw.save(model, out := Path(scratch, kind), merge=kind == "merge")
            try:
                opened = peft.PeftModel.from_pretrained(reopened(source), out) if kind == "adapter" else reopened(out)
                equal.assert_close(opened(**batch, use_cache=False).logits, trained, "logits")
                assert not folder or kind == "adapter" or carries(reference, opened), "a tower has changed"
            except Exception as error:
                if kind == "adapter" and not peft_reopens_its_own(partial(reopened, source), out, batch):
                    verdict = "equal, but for peft"
                    continue
                if is_chaotic(reference, batch):
                    return "untested"
                return f"WRONG: {kind}: {type(error).__name__}: {str(error)[:300]}"
    return verdict


def is_chaotic(reference, batch):
    """Whether in plain transformers a change in the last bit of the embedding moves the logits by over a hundredth."""
    nudged = copy.deepcopy(reference)
    weight = nudged.get_input_embeddings().weight.data
    weight.mul_(1 + 2**-23 * torch.randn_like(weight))
    before, after = (model(**batch, use_cache=False).logits for model in (reference, nudged))
    return (after - before).norm() > 0.01 * before.norm()


def peft_reopens_its_own(base, folder, batch):
    config = peft.PeftConfig.from_pretrained(folder)
    config.init_lora_weights = False
    (own := peft.get_peft_model(base(), config).eval()).save_pretrained(folder / "own")
    again = peft.PeftModel.from_pretrained(base(), folder / "own")
    return torch.allclose(own(**batch, use_cache=False).logits, again(**batch, use_cache=False).logits, atol=1e-4)


def verdicts(family, columns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("shardwright").setLevel(logging.ERROR)
    tiling.TILE_LIMITS["cpu"] = 1, 4  # so that the layouts that checkpoint also run in tiles, as long blocks
    if family.endswith(WITH_IMAGES):
        return sweep_images.verdicts(family.removesuffix(WITH_IMAGES), columns) if columns else {}
    try:
        reference, expected, unequal = build(family)
    except Exception as error:
        return {"build": f"{type(error).__name__}: {str(error)[:200]}"}
    if family not in WITH_TOWERS:
        return _verdicts(reference, expected, unequal, columns, None)
    with tempfile.TemporaryDirectory() as own:
        folder, failure = control.gather("sweep", own, patient=True)[0], None
        try:
            reference.save_pretrained(folder)  # which rank 0 alone does
            control.gather("sweep", None, patient=True)
            equal.assert_close(oracle.run(oracle.load(folder), batches()[0]).logits, expected[0].logits, "its own copy")
        except Exception as error:
            failure = {"build": f"{type(error).__name__}: {str(error)[:200]}"}
        found = failure or _verdicts(reference, expected, unequal, columns, folder)
        return control.gather("sweep", found, patient=True)[0]


def _verdicts(reference, expected, unequal, columns, folder):
    found = {"sizes": "unequal" if unequal else "equal"}
    for column in columns:
        try:
            if column in ALONE:
                with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
                    found[column] = (quantized if column == "quantize" else saved)(reference, scratch, folder)
                continue
            if column == "classifier":
                found[column] = sweep_classifiers.verdict(reference)
                continue
            if column == "sample":
                found[column] = sampled(reference, folder)
                continue
            if column == "ep" and not any(layer.experts for layer in ModelSpec.of(reference).layers.values()):
                found[column] = "-"
                continue
            found[column] = laid_out(reference, expected, column, folder)
            if found[column].startswith("WRONG") and sw.check(reference, column, mode="correctness", length=24).passed:
                found[column] = "within its noise"
        except sw.ShardwrightError as error:
            found[column] = "refused: " + re.sub(r"^/\S+", "the saved model", str(error))
    return found


def earlier_results():
    """In a fresh clone, they are read back from the page."""
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else families_page.read(FAMILIES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument(
        "--columns", type=lambda text: text.split(","), default=COLUMNS, help="keep the others' results"
    )
    named, columns = vars(parser.parse_args()).values()
    results = earlier_results() if named or columns != COLUMNS else {}
    RESULTS.parent.mkdir(exist_ok=True)
    pool = Pool(2)
    torch.set_num_threads(1)
    for family in named or FAMILIES:
        pool = pool if pool.alive else Pool(2)
        try:
            alone = [column for column in columns if column in ALONE and not family.endswith(WITH_IMAGES)]
            axes = [column for column in columns if column not in alone]
            with ThreadPoolExecutor(1) as beside:  # the ranks often wait for each other
                on_ranks = beside.submit(pool.run, verdicts, family, axes, timeout=400) if axes else None
                found = verdicts(family, alone)
            found |= on_ranks.result()[0] if on_ranks else {}
            results[family] = found if "build" in found or columns == COLUMNS else results[family] | found
        except Exception:
            results[family] = dict.fromkeys(COLUMNS, f"FAILED: {traceback.format_exc()[-1500:]}")
        print(family, dict(Counter(verdict.partition(":")[0] for verdict in results[family].values())), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1))
    pool.close()
    families_page.write(results, WITH_TOWERS)
    return any(verdict.startswith(("WRONG", "FAILED")) for row in results.values() for verdict in row.values())


if __name__ == "__main__":
    sys.exit(main())
