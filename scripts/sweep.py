"""Runs every causal language model that transformers can build tiny under every axis, and writes docs/families.md.

    python -m scripts.sweep [FAMILY ...]

Each family ends equal to plain transformers (loss, logits, every gradient) or refused. Anything else fails the sweep.
"""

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
from contextlib import redirect_stderr
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardwright as sw
from shardwright.parallel import tiles
from shardwright.parallel.layout import AXES
from shardwright.runtime import control
from tests.support import equal, oracle, tiny
from tests.support.pool import Pool

PAGE, RESULTS = Path("docs/families.md"), Path("build/sweep.json")
COLUMNS = (*AXES, "quantize")
# Whichever of these a config has. Windows and thresholds are short, so that they bite.
SIZES = {
    r"(num_attention|num|n|decoder_attention|encoder_attention|swa_num_attention)_heads?": 4,
    r"num_key_value_heads|num_kv_heads": 2,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|word_embed_proj_dim|attention_hidden_size|lru_width": 64,
    r"(global_)?head_dim|v_head_dim|d_head|kv_channels|(kv|q)_lora_rank|hidden_size_per_layer_input|index_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|state_size|ssm_state_size|linear_(key|value)_head_dim": 8,
    r".*intermediate_size(_mlp)?|.*ffn_dim|.*ffn_hidden_size|d_inner|n_inner|dff|dim_ff": 48,
    r"num_(hidden_|decoder_)?layers|n_layers?|(de|en)coder_layers": 4,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|linear_num_(key|value)_heads": 4,
    r"index_n_heads": 32,  # with few, scores tie at zero, and the choice of tokens depends on the row's length
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts|first_k_dense_replace|n_groups": 1,
    r"(decoder_)?vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"sliding_window(_size)?|attention_window_size|window_size|attention_chunk_size|floor_scale|index_topk": 5,
    r"(mamba_)?chunk_size": 8,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim": 16,
    r"mamba_d_ssm": 128,
    r"num_kv_shared_layers": 0,
}
# Defaults that are None, and that a model needs or that should be tried.
UNSET = (
    "num_key_value_heads",
    "sliding_window",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "n_group",
    "topk_group",
)


def shrunk(values, keep=()):
    small, layers = {}, values.get("num_hidden_layers")
    for name, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in keep:
            small[name] = value
        elif isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value, keep) | ({"depth": 1} if "depth" in value else {})
        elif (size is not None and type(value) is int) or (value is None and name in UNSET):
            small[name] = size
        elif isinstance(value, list) and len(value) == layers and "token" not in name:
            kinds = list(dict.fromkeys(map(json.dumps, value)))
            small[name] = [json.loads(kind) for kind in (kinds * 4)[:4]]
        elif name.endswith("_token_id") and type(value) is int and value >= tiny.VOCABULARY:
            small[name] = 0 if "pad" in name else 2
        else:
            small[name] = True if name in ("is_decoder", "use_sliding_window") else value
    if "kv_lora_rank" in small and "head_dim" not in keep:
        small |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
    return small


def build(family):
    """The first way of shrinking the default config that plain transformers can run."""
    kind, failure = transformers.CONFIG_MAPPING[family], None
    full = {"head_dim", "global_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"}
    for keep, extra in (
        ((), {}),
        ((), {"head_dim": 16}),
        (full, {}),
        ((), {"num_heads": 8}),
        ({"num_hidden_layers", "layer_types"}, {}),
    ):
        try:
            config = kind.from_dict(shrunk(kind().to_dict(), keep) | extra)
            with torch.device("meta"):
                count = sum(
                    p.numel() for p in transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters()
                )
            if count > 3e7:
                raise MemoryError("it stays large")
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=torch.float32
            )
            model = tiny.randomize(model).eval()
            expected = truths(model)
            if not all(e.loss.isfinite() and e.norm < float("inf") for e in expected):
                raise FloatingPointError("it is not finite")
            return model, expected
        except Exception as error:
            failure = failure or error
    raise failure


def batches():
    padded = tiny.padded()
    return [{key: value[:3] for key, value in padded.items()}, tiny.packed(((5, 8, 3), (14, 2)))]


def truths(model):
    own = copy.deepcopy(model)
    return [oracle.run(own, batch) for batch in batches()]


def laid_out(reference, expected, axis):
    """A mismatch is noted and not raised, so that the ranks stay in step."""
    model = sw.parallelize(copy.deepcopy(reference), axis, grad_checkpoint=axis in ("ring", "tpsp"))
    verdict = "equal"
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
    return next((theirs for theirs in control.gather("sweep", verdict) if theirs != "equal"), "equal")


def quantized(reference, out):
    """What plain transformers makes of the saved model must be as far from the original as the report says."""
    if type(reference.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "untested"  # plain transformers cannot load its own copy of this tiny model
    rows = [{"input_ids": row.tolist()} for row in tiny.ids(5, 24)]
    report = sw.quantize(reference, rows, out=out, samples=4, held_out=1, shuffle=False, dtype="float32")
    try:
        kl = oracle.divergence(copy.deepcopy(reference), oracle.load_whole(out), tiny.ids(5, 24)[4:])
        equal.assert_close(report.kl, kl, "KL", floor=1e-6, tolerance=1e-3)
    except Exception as error:
        return f"WRONG: {type(error).__name__}: {str(error)[:300]}"
    return "equal"


def verdicts(family, columns):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("shardwright").setLevel(logging.ERROR)
    tiles.TILE_LIMITS["cpu"] = 1, 4  # so that the layouts that checkpoint also run in tiles
    try:
        reference, expected = build(family)
    except Exception as error:
        return {"build": f"{type(error).__name__}: {str(error)[:200]}"}
    found = {}
    for column in columns:
        try:
            if column == "quantize":
                with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
                    found[column] = quantized(reference, scratch)
                continue
            found[column] = laid_out(reference, expected, column)
            if found[column] != "equal" and sw.check(reference, column, mode="correctness", length=24).passed:
                found[column] = "within its noise"
        except sw.ShardwrightError as error:
            found[column] = "refused: " + str(error)
    return found


def page(results):
    built = {family: row for family, row in sorted(results.items()) if "build" not in row}
    reasons = {}

    def cell(verdict):
        if not verdict.startswith("refused"):
            return verdict.partition(":")[0]
        because = re.sub(
            r" \(.*\)", "", verdict.partition("because ")[2].rpartition("; ")[0] or verdict[9:].partition("; ")[0]
        )
        return f"refused ({reasons.setdefault(because, len(reasons) + 1)})"

    counts = [str(sum(row[axis] == "equal" for row in built.values())) for axis in COLUMNS]
    table = [["family", *COLUMNS], ["---"] * (len(COLUMNS) + 1), [f"**equal, of {len(built)}**", *counts]]
    table += [[family, *(cell(row[axis]) for axis in COLUMNS)] for family, row in built.items()]
    lines = [
        "# Model families\n",
        f"Written by `python -m scripts.sweep` with transformers {transformers.__version__} and torch "
        f"{torch.__version__}, on two CPU",
        "ranks. Each family is built tiny with random weights and short windows, "
        "and run on a padded and a packed batch.",
        "*Equal* means that the loss, "
        "the logits and every gradient are within 1e-4 (relative) of plain transformers in",
        "float32. *Within its noise* marks a random model that amplifies rounding past that bound, and that passes",
        "[`check`](check.md#tolerances), which measures this. Under *quantize*, equal means that plain",
        "transformers loads the result whole, and finds the KL that we report.",
        "A refusal comes from a [probe of your own config](design.md#probes), so it can differ from this table.\n",
        *("| " + " | ".join(row) + " |" for row in table),
        "\nA layout is refused because:\n",
        *(f"{number}. {reason}" for reason, number in reasons.items()),
        "\nThe script could not get plain transformers to run a tiny model of these families, so they are untested:",
        ", ".join(sorted(set(results) - set(built))) + ".",
    ]
    return "\n".join(lines) + "\n"


def main():
    named = sys.argv[1:]
    results = json.loads(RESULTS.read_text()) if named and RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    pool = Pool(2)
    torch.set_num_threads(1)
    for family in named or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pool = pool if pool.alive else Pool(2)
        try:
            results[family] = pool.run(verdicts, family, AXES, timeout=200)[0]
            # Inside a job, compressed-tensors divides its loading among the ranks, so this column runs here.
            results[family] |= verdicts(family, ["quantize"]) if "build" not in results[family] else {}
        except Exception:
            results[family] = dict.fromkeys(COLUMNS, f"FAILED: {traceback.format_exc()[-1500:]}")
        print(family, dict(Counter(verdict.partition(":")[0] for verdict in results[family].values())), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1))
    pool.close()
    PAGE.write_text(page(results))
    return any(verdict.startswith(("WRONG", "FAILED")) for row in results.values() for verdict in row.values())


if __name__ == "__main__":
    sys.exit(main())
