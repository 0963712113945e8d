"""The keys that axolotl and LlamaFactory both have from transformers' `TrainingArguments`, and DeepSpeed's file."""

import math
import re
from typing import Any

from shardwright.cli.translate.keys import Keys, listed
from shardwright.errors import ShardwrightError
from shardwright.runtime import documents, paths

KERNELS = "we choose the kernels, and always compute the loss in chunks"
DATA = "we read, cache and stream data in our own way, and pad nothing"
RECORDS = "every step is recorded in metrics.jsonl and report.html"
WRAPPING = "we find the blocks to shard, and our checkpoints resume under any layout"
RAY = "the command starts its own ranks; give --ranks, or start it with torchrun or srun"
UPLOAD = "nothing is uploaded; docs/output.md has the line that does it"
ADAMW = "adamw adamw_hf adamw_torch adamw_torch_fused adamw_apex_fused optimi_adamw paged_adamw_32bit"
EIGHT_BIT = "adamw_8bit adamw_bnb_8bit adamw_torch_8bit ao_adamw_8bit paged_adamw_8bit"
OPTIMIZERS = dict.fromkeys(ADAMW.split(), "adamw") | dict.fromkeys(EIGHT_BIT.split(), "adamw8bit") | {"muon": "muon"}
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
SCHEDULES |= {"cosine_with_min_lr": "cosine", "warmup_stable_decay": "wsd"}


def optimizer(keys: Keys, key: str) -> None:
    """The optimizer that `key` names, and its settings."""
    if keys.peek(key) in ("adamw_torch_4bit", "ao_adamw_4bit"):
        keys.note(key, "AdamW's state is held in 8 bits, which is our least")
        keys.set(optimizer="adamw8bit")
    else:
        keys.set(optimizer=keys.choose(key, OPTIMIZERS, option="optimizer"))
    keys.copy(**{name: name for name in ("weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon")})


def schedule(keys: Keys, key: str, default: str, rate: float | None, warmup: float) -> None:
    """The learning rate over the run. The other arguments are the tool's defaults."""
    rate, is_flat = keys.take("learning_rate", rate), keys.peek(key) == "constant"
    keys.set(learning_rate=rate, schedule=keys.choose(key, SCHEDULES, default, "schedule"))
    if is_flat:
        keys.ignore("transformers' schedule constant has no warm-up", "warmup_steps warmup_ratio")
    ratio = min(float(keys.take("warmup_ratio", warmup)), 1 - 1e-9)
    keys.set(warmup=0 if is_flat else keys.take("warmup_steps", ratio))
    with keys.inner("lr_scheduler_kwargs", keys.take("lr_scheduler_kwargs", {})) as more:
        more.copy(min_learning_rate="min_lr", decay="num_decay_steps")
        if share := more.take("min_lr_rate") or more.take("min_lr_ratio"):
            keys.set(min_learning_rate=float(share) * float(rate or 0))
        more.lack("remove it, to hold the peak until the decay", "num_stable_steps")
        more.lack("use cosine", "decay_type", ["cosine"])
        more.lack("use linear", "warmup_type", ["linear"])


def length(keys: Keys, epochs_key: str, epochs: float) -> None:
    """How long the run is. A count of steps wins."""
    if (steps := int(keys.take("max_steps", -1))) > 0:
        keys.set(steps=steps)
        keys.ignore("max_steps decides the run's length", epochs_key)
    else:
        keys.set(epochs=keys.take(epochs_key, epochs))


def every(keys: Keys, kind: str, steps: float | None, per_epoch: float | None) -> None:
    """How often the run does `kind`, which is eval or save. Steps below 1 are a share of the run."""
    values, strategy = keys.result.values, keys.take(f"{kind}_strategy")
    if strategy in ("no", False):
        return
    if strategy == "epoch" and not per_epoch:
        steps, per_epoch = None, 1
    if steps is not None and 0 < float(steps) < 1 and "steps" not in values:
        per_epoch, steps = 1 / (float(steps) * float(values["epochs"])), None
    elif steps:
        steps = math.ceil(float(steps) * (values["steps"] if float(steps) < 1 else 1))
    keys.set(**{f"{kind}_every": steps} if steps else {f"{kind}s_per_epoch": per_epoch})


def best(keys: Keys, patience_key: str) -> None:
    """Early stopping, and keeping the best model."""
    keys.copy(patience=patience_key, keep_best="load_best_model_at_end")
    name, is_more = keys.take("metric_for_best_model"), keys.take("greater_is_better")
    name, is_sft = str(name or "loss").removeprefix("eval_"), keys.result.values.get("objective", "sft") == "sft"
    figures = {"loss": "loss", "accuracy": "token_accuracy" if is_sft else "accuracy"}
    if name not in figures:
        keys.refuse("metric_for_best_model", f"we know {name} by another name; use loss or accuracy", "best_by")
    elif name != "loss" or is_more:
        keys.set(best_by=f"{'min' if is_more is False else 'max'}:{figures[name]}")


def precision(keys: Keys) -> None:
    """The compute type."""
    asked = keys.take("bf16")
    if keys.peek("fp16"):
        keys.note("fp16", "we compute in bfloat16 where the hardware is fast at it, and otherwise in float32")
    elif asked is True:
        keys.set(dtype="bfloat16")
    keys.take("fp16")


def trackers(keys: Keys) -> None:
    """`report_to`."""
    for name in listed(keys.take("report_to")):
        if name in ("wandb", "tensorboard"):
            keys.set(**{name: True})
        elif name != "none":
            keys.note(f"report_to ({name})", RECORDS)


def deepspeed(keys: Keys) -> None:
    """The ZeRO stage and the offload. The files that come with the tools say both in their names."""
    if not (given := keys.take("deepspeed")):
        return
    try:
        zero: Any = (given if isinstance(given, dict) else documents.read(paths.given(given))).get(
            "zero_optimization", {}
        )
        places = [zero.get(name, {}).get("device", "none") for name in ("offload_optimizer", "offload_param")]
        stage, offloads = int(zero.get("stage", 0)), places != ["none", "none"]
    except ShardwrightError as error:
        if not (named := re.search(r"(?:zero|ds_z)([0-3])[^/]*\.json$", given)):
            return keys.refuse("deepspeed", str(error), "zero")
        stage, offloads = int(named[1]), "offload" in named[0]
    keys.set(zero={0: 0, 1: 2, 2: 2}.get(stage), cpu_offload=offloads or None)


def rest(keys: Keys) -> None:
    """The keys that mean the same in both tools, and those that do nothing here."""
    keys.copy(keep="save_total_limit", resume_from="resume_from_checkpoint", compile="torch_compile")
    keys.copy(trust_remote_code="trust_remote_code")
    keys.set(seed=keys.take("seed", 42))
    keys.ignore(KERNELS, "tf32 torch_compile_* gradient_checkpointing_kwargs use_reentrant_gc")
    keys.ignore(DATA, "dataloader_* remove_unused_columns streaming data_seed")
    keys.ignore(RECORDS, "logging_* log_level plot_loss debug include_* disable_tqdm")
    keys.ignore(WRAPPING, "ddp_* save_only_model save_safetensors local_rank")
    keys.ignore(RAY, "use_ray ray_* resources_per_worker placement_strategy")
    keys.ignore(UPLOAD, "hub_* push_to_hub")
    keys.ignore(
        "held-out data is scored at the start too, in batches of the run's size",
        "eval_on_start do_eval *eval_batch_size",
    )
    keys.lack("remove it, since we shuffle whole sequences", "group_by_length")
    keys.lack("remove it", "neftune_noise_alpha label_smoothing_factor")
