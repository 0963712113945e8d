"""A LlamaFactory config, with its dataset_info.json. A key that is absent has LlamaFactory's default."""

import re
from pathlib import Path
from typing import Any

from shardwright.cli.translate import trainer
from shardwright.cli.translate.keys import Keys, listed, with_view
from shardwright.cli.translate.trainer import DATA, KERNELS, RECORDS
from shardwright.errors import ShardwrightError
from shardwright.runtime import documents, paths

TOOL, SIGN = "LlamaFactory", "model_name_or_path"
INFO = "dataset_info.json"
STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
TEMPLATES = {"chatml": "chatml", "llama3": "llama3", "qwen": "qwen2.5", "qwen2_vl": "qwen2.5"}
TEMPLATES |= {
    f"{name}{mode}": ours
    for name, ours in (("qwen3", "qwen3"), ("qwen3_vl", "qwen3"), ("qwen3_5", "qwen3.5"))
    for mode in ("", "_nothink")
}
TEMPLATES |= {"gemma": "gemma3", "gemma2": "gemma3", "gemma3": "gemma3", "gemma4": "gemma4"}
TAGS = {
    "role_tag": ["from", "role"],
    "content_tag": ["value", "content"],
    "user_tag": ["human", "user"],
    "assistant_tag": ["gpt", "assistant"],
    "system_tag": ["system"],
    "observation_tag": ["observation", "tool"],
    "function_tag": ["function_call"],
}


def translate(keys: Keys) -> None:
    """Accounts for all of a file's keys."""
    keys.apply(_data, _objective, _model, _adapter, _training, _records, trainer.precision, trainer.deepspeed)
    keys.apply(trainer.trackers, trainer.rest, _rest)
    keys.finish()


def _data(keys: Keys) -> None:
    stage, folder = keys.peek("stage", "sft"), str(keys.take("dataset_dir", "data"))
    shared = {"rows": keys.take("max_samples"), "images_in": keys.take("media_dir")}
    for key, option in (("dataset", "data"), ("eval_dataset", "eval_data")):
        try:
            names = listed(keys.take(key))
            info, home = _info(folder, keys.result.file) if names else ({}, "")
            keys.set(**{option: [_named(keys, name, info, home, stage, shared, option) for name in names] or None})
        except ShardwrightError as error:
            keys.refuse(key, str(error), option)
    keys.set(eval_fraction=keys.take("val_size") or None, length=keys.take("cutoff_len", 2048))
    if stage in ("sft", "pt"):
        keys.set(packing=bool(keys.take("packing", stage == "pt") | keys.take("neat_packing", False)))
        keys.set(all_tokens=keys.take("train_on_prompt") or None)
    keys.ignore("rows of this stage are scored whole, and never packed", "packing neat_packing train_on_prompt")
    if stage == "pt":
        keys.ignore("plain text has no template", "template")
    keys.set(chat_template=keys.choose("template", TEMPLATES, option="chat_template"))
    if keys.take("mix_strategy", "concat") != "concat":
        keys.set(data_weights=keys.take("interleave_probs") or [1] * len(keys.result.values.get("data", ())) or None)
        if int(keys.peek("max_steps", -1)) <= 0:
            keys.refuse("mix_strategy", "an epoch of a mixture has another length here; give max_steps", "steps")
    keys.ignore("mix_strategy is concat", "interleave_probs")
    keys.ignore(
        DATA, "preprocessing_* overwrite_cache buffer_size cache_dir data_shared_file_system ignore_pad_token_for_loss"
    )
    keys.ignore("each held-out set is scored by name", "eval_on_each_dataset")
    keys.lack("give the earlier answers a weight of 0", "mask_history")
    keys.lack("put it in the rows", "default_system tool_format")
    keys.lack("set it in the rows' chat_template_kwargs", "enable_thinking", [True])
    keys.lack("remove it, since data is always shuffled", "disable_shuffling")
    keys.lack("remove it to train, since we keep a cache of our own; `shardwright data` fills that", "tokenized_path")


def _info(folder: str, file: Path) -> tuple[dict[str, Any], str]:
    """The data sets' descriptions, and the folder of their files. It is looked for beside the config too."""
    remote = folder.removeprefix("REMOTE:") if folder.startswith("REMOTE:") else None
    home = f"hf://datasets/{remote}" if remote else folder
    for place in (paths.given(folder), file.parent / folder, file.parent):
        if (place / INFO).is_file():
            return documents.read(place / INFO), home if remote else str(place)
    if remote:
        import huggingface_hub

        try:
            return documents.read(Path(huggingface_hub.hf_hub_download(remote, INFO, repo_type="dataset"))), home
        except (OSError, ValueError, huggingface_hub.errors.HTTPError):
            pass
    raise ShardwrightError(f"there is no {INFO} in {folder}, or beside the config; correct dataset_dir")


def _named(
    keys: Keys, name: str, info: dict[str, Any], home: str, stage: str, shared: dict[str, Any], option: str
) -> str:
    if name not in info:
        raise ShardwrightError(f"{INFO} does not describe {name}; correct the name")
    with keys.inner(f"{INFO}: {name}", info[name], option) as one:
        hub, file, subset, inside = (one.take(key) for key in ("hf_hub_url", "file_name", "subset", "folder"))
        split, file = one.take("split", "train"), file or one.take("cloud_file_name")
        for mirror in ("ms_hub_url", "om_hub_url"):  # LlamaFactory takes these only on request
            one.take(mirror)
        if not (hub or file):
            raise ShardwrightError(f"{name} has no hf_hub_url or file_name; download it, and name its file")
        one.lack("give max_samples", "num_samples")
        with one.inner("tags", one.take("tags", {}), option) as tags:
            for tag, known in TAGS.items():
                tags.lack(f"rename it in the rows to {' or '.join(known)}", tag, known)
        with one.inner("columns", one.take("columns", {}), option) as columns:
            view = _view(
                columns,
                stage,
                one.choose("formatting", {"alpaca": False, "sharegpt": True, "openai": True}, "alpaca", option),
            )
        if bool(one.take("ranking")) != (stage in ("dpo", "rm")):
            raise ShardwrightError(f"the ranking of {name} does not suit the stage {stage}; name another data set")
    if not hub:
        place = file if "://" in file else f"{home}/{file}" if "://" in home else str(Path(home, file))
    else:
        place = f"hf://datasets/{hub}/{inside}/" if inside else f"{hub}{f'@{subset}' if subset else ''}:{split}"
    is_elsewhere = "images" in view and not hub and "://" not in home and Path(place).parent != Path(home)
    return with_view(
        place, view | {"rows": shared["rows"], "images_in": shared["images_in"] or (is_elsewhere and home)}
    )


def _view(columns: Keys, stage: str, is_chat: bool) -> dict[str, str]:
    """Only the columns that are named are read, and the question's two parts are joined by a line feed."""
    columns.lack("remove those rows, since we read only text and images", "videos audios")
    view = {
        name: columns.take(name) for name in ("system", "tools", "images", "chosen", "rejected", "kto_tag", "history")
    }
    messages, prompt = columns.take("messages", "conversations"), columns.take("prompt", "instruction")
    query, response = columns.take("query", "input"), columns.take("response", "output")
    if stage == "pt":
        return {"text": prompt}
    own = (
        {"messages": messages}
        if is_chat
        else {"instruction": f"{prompt}+{query}", "output": not view["chosen"] and response}
    )
    return {name: column for name, column in (own | view).items() if column}


def _objective(keys: Keys) -> None:
    keys.set(objective=(objective := keys.choose("stage", STAGES, "sft")))
    keys.lack("use shardwright eval or generate", "do_predict predict_with_generate")
    keys.lack("use shardwright eval or export", "do_train", [True])
    if objective == "dpo":
        loss = keys.choose(
            "pref_loss", {name: name for name in ("sigmoid", "hinge", "ipo", "orpo", "simpo")}, "sigmoid", "loss_type"
        )
        weights = {loss: 1, "sft": keys.take("pref_ftx"), "bco_pair": keys.take("pref_bco_weight")}
        used = {name: weight for name, weight in weights.items() if name and weight}
        keys.set(
            loss_type=",".join(used) if used != {"sigmoid": 1} else None,
            loss_weights=list(used.values()) if len(used) > 1 else None,
        )
        keys.set(simpo_gamma=keys.take("simpo_gamma") if loss == "simpo" else None)
        keys.lack("pass --loss-type robust with --label-smoothing", "dpo_label_smoothing")
    if objective == "kto":
        keys.copy(desirable_weight="kto_chosen_weight", undesirable_weight="kto_rejected_weight")
        keys.lack("remove it", "pref_ftx")
    if objective in ("dpo", "kto"):
        keys.copy(beta="pref_beta")
    keys.ignore("it is for another stage or loss", "pref_* kto_* simpo_gamma dpo_label_smoothing")
    keys.lack("remove it, since the reference is the model that the run begins with", "ref_model*")


def _model(keys: Keys) -> None:
    keys.copy(model="model_name_or_path", random_init="train_from_scratch")
    keys.set(revision=None if (revision := keys.take("model_revision")) == "main" else revision)
    keys.set(add_tokens=listed(keys.take("add_tokens")) + listed(keys.take("add_special_tokens")) or None)
    has_images = any(re.search("[#,]images=", name) for name in keys.result.values.get("data", ()))
    keys.set(max_pixels=keys.take("image_max_pixels", 768 * 768 if has_images else None))
    frozen = {keys.take(name, True) for name in ("freeze_vision_tower", "freeze_multi_modal_projector")}
    if len(frozen) > 1:
        keys.refuse(
            "freeze_vision_tower", "we train the tower and its projector together; give both keys one value", "freeze"
        )
    keys.set(train_towers=False in frozen or None)
    keys.lack("name its parameters with --freeze", "freeze_language_model")
    keys.lack("use --rope-theta, or --set", "rope_scaling")
    keys.ignore("we read no video or audio", "video_* audio_*")
    keys.ignore("the vocabulary grows when tokens are added", "resize_vocab")


def _adapter(keys: Keys) -> None:
    is_adapted = keys.choose("finetuning_type", {"lora": True, "full": False}, "lora")
    if (bits := keys.take("quantization_bit")) not in (None, 4):
        keys.note("quantization_bit", "the base stays as it is stored; --qlora keeps it in 4 bits")
    keys.set(qlora=bits == 4 or None)
    keys.ignore("a 4-bit base is NF4, experts included, with its scales in full", "quantization_* double_quantization")
    if not is_adapted:
        return keys.ignore("there is no adapter", "lora_* use_rslora use_dora")
    if folder := keys.take("adapter_name_or_path"):
        keys.set(model=folder)
        if keys.result.values.get("objective") in ("dpo", "kto"):
            keys.refuse(
                "adapter_name_or_path",
                "our reference would include the adapter, and LlamaFactory's does not; to accept that, give the "
                "adapter as model_name_or_path",
            )
        return keys.ignore("the adapter goes on as it is", "lora_* use_rslora use_dora")
    targets = listed(keys.take("lora_target", "all"))
    keys.set(lora=keys.take("lora_rank", 8), lora_targets=None if targets == ["all"] else targets)
    keys.set(lora_dropout=keys.take("lora_dropout") or None)
    keys.copy(lora_alpha="lora_alpha", rslora="use_rslora", dora="use_dora")
    if whole := set(listed(keys.take("additional_target"))):
        if whole != {"embed_tokens", "lm_head"}:
            keys.refuse(
                "additional_target", "we train embed_tokens and lm_head together; name both", "train_embeddings"
            )
        keys.set(train_embeddings=True)


def _training(keys: Keys) -> None:
    """A step has per_device_train_batch_size * gradient_accumulation_steps sequences on each rank."""
    keys.set(micro_batch_size=keys.take("per_device_train_batch_size", 8))
    keys.set(accumulation_steps=keys.take("gradient_accumulation_steps", 1))
    trainer.optimizer(keys, "optim")
    keys.set(optimizer="muon" if keys.take("use_muon") else None)
    trainer.schedule(keys, "lr_scheduler_type", "linear", 5e-5, 0)
    trainer.length(keys, "num_train_epochs", 3)
    is_off, is_on = keys.take("disable_gradient_checkpointing"), keys.take("gradient_checkpointing")
    keys.set(grad_checkpoint=bool(is_on or not is_off) or None)
    if keys.take("pure_bf16"):
        keys.set(dtype="bfloat16")
        keys.note("pure_bf16", "master weights stay in float32")


def _records(keys: Keys) -> None:
    """LlamaFactory goes on from the folder's last checkpoint, unless it may overwrite."""
    overwrites = bool(keys.take("overwrite_output_dir"))
    keys.set(out=keys.take("output_dir"), **{"overwrite" if overwrites else "resume": True})
    keys.set(keep=0)
    trainer.every(keys, "save", keys.take("save_steps", 500), None)
    if keys.result.values.keys() & {"eval_data", "eval_fraction"}:
        usual = keys.peek("logging_steps", 500) if keys.peek("eval_strategy") == "steps" else None
        trainer.every(keys, "eval", keys.take("eval_steps", usual), None)
    keys.ignore("nothing is held out", "eval_steps eval_strategy")
    trainer.best(keys, "early_stopping_steps")
    keys.copy(run_name="run_name")
    keys.ignore(RECORDS, "*swanlab* compute_accuracy print_param_status")


def _rest(keys: Keys) -> None:
    keys.ignore(
        KERNELS,
        "flash_attn enable_liger_kernel use_unsloth* use_v1_kernels upcast_* use_fast_tokenizer low_cpu_mem_usage",
    )
    keys.lack(
        "remove it",
        "use_galore use_apollo use_badam use_adam_mini use_llama_pro use_*ft_loss "
        "pissa_init loraplus_* shift_attn ld_alpha create_new_adapter",
    )
