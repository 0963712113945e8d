"""An axolotl config. A key that is absent has axolotl's default."""

import json
import math
import re

from shardwright.cli.translate import axolotl_data, trainer
from shardwright.cli.translate.keys import Keys, listed
from shardwright.cli.translate.trainer import DATA, KERNELS, RECORDS, WRAPPING

TOOL, SIGN = "axolotl", "base_model"
TEMPLATES = {"tokenizer_default": None, "chatml": "chatml", "llama3": "llama3", "gemma": "gemma3", "gemma3": "gemma3"}
TEMPLATES |= {"gemma4": "gemma4", "qwen_25": "qwen2.5", "qwen2_vl": "qwen2.5", "qwen3": "qwen3", "qwen3_5": "qwen3.5"}
FALLBACK = "tokenizer_default_fallback_"
PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel")  # that only make a run faster


def translate(keys: Keys) -> None:
    """Accounts for all of a file's keys."""
    keys.apply(_model, _objective, _data, _batch, _optimizer, _adapter, _tokens, _layout, _memory, _records)
    keys.apply(trainer.precision, trainer.deepspeed, trainer.rest, _rest)
    keys.finish()


def _model(keys: Keys) -> None:
    keys.copy(model="base_model", revision="revision_of_model", random_init="reinit_weights")
    keys.ignore("a model loads as the class that it was published as", "model_type tokenizer_type is_*_derived_model")
    same = [keys.result.values["model"]]
    keys.lack("put that file in the model's folder", "base_model_config tokenizer_config", same)
    overrides = keys.take("overrides_of_model_config", {}) | keys.take("model_config", {})
    keys.set(set=[f"{name}={json.dumps(value)}" for name, value in overrides.items()] or None)
    if keys.peek("model_quantization_config_kwargs", {}).get("dequantize"):
        keys.ignore(
            "a quantized checkpoint is decoded for training, unless you pass --qlora", "model_quantization_config*"
        )


def _objective(keys: Keys) -> None:
    losses = {"ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
    kind = str(keys.peek("rl"))
    objective = keys.choose("rl", {name: name for name in ("dpo", "kto", "grpo")} | dict.fromkeys(losses, "dpo"))
    keys.set(objective="reward" if keys.take("reward_model") else objective, loss_type=losses.get(kind))
    keys.lack("use 1, and reward_model", "num_labels", [1])
    keys.lack("train an outcome reward model, with reward_model", "process_reward_model")
    keys.copy(beta="rl_beta", loss_weights="dpo_loss_weights", label_smoothing="dpo_label_smoothing")
    keys.copy(desirable_weight="kto_desirable_weight", undesirable_weight="kto_undesirable_weight")
    keys.copy(center_rewards="center_rewards_coefficient", simpo_gamma="simpo_gamma", loss_type="dpo_loss_type")
    keys.copy(beta="orpo_alpha" if kind == "orpo" else "dpo_beta")
    if kind == "simpo" and (alpha := keys.take("cpo_alpha", 1)):
        keys.set(loss_type="simpo,sft", loss_weights=f"1,{alpha}")
    keys.ignore(
        "the reference's scores are computed once, before the first step",
        "precompute_ref_log_probs rl_adapter_ref_model",
    )
    with keys.inner("trl", keys.take("trl", {})) as trl:
        trl.copy(beta="beta", max_new_tokens="max_completion_length", generations="num_generations")
        trl.copy(temperature="temperature", reward_weights="reward_weights", iterations="num_iterations")
        trl.copy(
            **{
                name: name
                for name in (
                    "epsilon",
                    "epsilon_high",
                    "loss_type",
                    "importance_sampling_level",
                    "mask_truncated_completions",
                )
            }
        )
        trl.set(
            scale_rewards=trl.choose(
                "scale_rewards", {"true": "group", "false": "none"} | {x: x for x in ("group", "batch", "none")}
            )
        )
        functions = [re.sub(r"^([\w.]+)\.(\w+)$", _in_file, name) for name in listed(trl.take("reward_funcs"))]
        trl.set(reward=functions or None)
        trl.ignore("we sample on the training model, or on the server that --sampler names", "use_vllm vllm_*")
        trl.ignore("samples go to rollouts.jsonl", "log_completions num_completions_to_print")
        trl.lack(
            "remove it, since the loss is of the whole distribution", "top_p top_k min_p repetition_penalty", [0, 1]
        )
        trl.lack("remove it, to sum the rewards first", "multi_objective_aggregation", ["sum_then_normalize"])
    keys.ignore("we sample on the training model, or on the server that --sampler names", "vllm")


def _in_file(found: re.Match[str]) -> str:
    return f"{found[1].replace('.', '/')}.py:{found[2]}"


def _data(keys: Keys) -> None:
    objective, is_corpus = keys.result.values.get("objective"), bool(keys.peek("pretraining_dataset"))
    data = axolotl_data.names(keys, "pretraining_dataset" if is_corpus else "datasets", "data")
    if keys.peek("dataset_exact_deduplication") and len(set(data)) > 1:
        keys.refuse("dataset_exact_deduplication", "we remove duplicates within one data set; join them", "data")
    elif keys.take("dataset_exact_deduplication") and data:
        data = [f"{data[0]}{',' if '#' in data[0] else '#'}unique=true"]
    keys.set(data=data or None, eval_data=axolotl_data.names(keys, "test_datasets", "eval_data") or None)
    keys.set(eval_fraction=keys.take("val_set_size") or None, length=keys.take("sequence_len", 512))
    keys.copy(min_length="min_sample_len")
    strategy = keys.choose("excess_length_strategy", {"drop": "drop", "truncate": "cut"}, "drop", "long_rows")
    keys.set(long_rows=None if objective == "grpo" else strategy)
    if objective:
        keys.ignore("rows of this objective are scored whole, and never packed", "sample_packing train_on_inputs")
    else:
        keys.set(
            packing=bool(keys.take("sample_packing")) or is_corpus, all_tokens=keys.take("train_on_inputs") or None
        )
    name = str(keys.peek("chat_template", ""))
    if name.startswith(FALLBACK):
        keys.note("chat_template", "the model's own template is used; for a model with none, pass --chat-template")
    elif name == "jinja" or keys.peek("chat_template_jinja"):
        keys.take("chat_template")
        if "{" in str(keys.peek("chat_template_jinja")):
            keys.refuse("chat_template_jinja", "we read a template from a file; give that file's path", "chat_template")
        keys.copy(chat_template="chat_template_jinja")
    elif template := keys.choose("chat_template", TEMPLATES, option="chat_template"):
        keys.set(chat_template=template)
    keys.ignore(
        DATA, "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset"
    )
    keys.ignore(
        DATA,
        "pad_to_sequence_len eval_sample_packing sample_packing_[gbe]* streaming_* pretrain_multipack_* multipack_*",
    )
    keys.lack("remove it, since data is always shuffled", "shuffle_merged_datasets", [True])
    keys.lack("remove it, since data is always shuffled", "curriculum_sampling sample_packing_sequentially")


def _batch(keys: Keys) -> None:
    """A step has micro_batch_size * gradient_accumulation_steps sequences on each data-parallel rank."""
    micro = int(keys.take("micro_batch_size", 1))
    steps = keys.take("gradient_accumulation_steps") or int(keys.take("batch_size", micro)) // micro
    keys.set(micro_batch_size=micro, accumulation_steps=steps)


def _optimizer(keys: Keys) -> None:
    trainer.optimizer(keys, "optimizer")
    steps = int(keys.peek("max_steps", -1))
    if steps <= 0 and keys.peek("warmup_steps", keys.peek("warmup_ratio")) is None:
        keys.note("the default warm-up's limit of 100 steps", "it is 3% of the run; give warmup_steps")
    trainer.schedule(keys, "lr_scheduler", "cosine", None, min(0.03, 100 / max(1, steps)))
    values, least = keys.result.values, float(keys.take("cosine_min_lr_ratio", 0))
    if least and values.get("schedule") == "cosine":
        keys.set(
            **{"schedule": "constant"} if least == 1 else {"min_learning_rate": least * float(values["learning_rate"])}
        )
    keys.lack("remove it, or use the schedule warmup_stable_decay", "cosine_constant_lr_ratio")


def _adapter(keys: Keys) -> None:
    is_packed = keys.take("load_in_4bit") or keys.peek("adapter") == "qlora"
    is_adapted = keys.choose("adapter", {"lora": True, "qlora": True, "": False})
    if keys.take("load_in_8bit"):
        keys.note("load_in_8bit", "the base stays as it is stored; --qlora keeps it in 4 bits")
    keys.set(qlora=bool(is_packed) or None)
    keys.ignore(
        "a 4-bit base is NF4, experts included, with its scales in full", "bnb_config_kwargs quantize_moe_experts"
    )
    keys.ignore(KERNELS, "lora_*_kernel lora_fan_in_fan_out peft_autocast_adapter_dtype")
    if trained := listed(keys.take("unfrozen_parameters")):
        if any(re.search(r"\[\d*:\d*\]$", pattern) for pattern in trained):
            keys.refuse("unfrozen_parameters", "we freeze whole parameters; leave out the range", "freeze")
        keys.set(freeze=[f"re:(?!{'|'.join(trained)})"])
    is_frozen = keys.take("freeze_mm_modules") or is_adapted or trained
    keys.set(train_towers=(bool(keys.peek("processor_type")) and not is_frozen) or None)
    if not is_adapted:
        return keys.ignore("there is no adapter", "lora_* peft_use_*")
    if folder := keys.take("lora_model_dir"):
        keys.set(model=folder)
        return keys.ignore("the adapter goes on as it is", "lora_* peft_use_*")
    if not keys.peek("lora_r"):
        keys.refuse("lora_r", "an adapter needs a rank; give it", "lora")
    keys.copy(lora="lora_r", lora_alpha="lora_alpha", rslora="peft_use_rslora", dora="peft_use_dora")
    modules, parameters = keys.take("lora_target_modules", []), listed(keys.take("lora_target_parameters"))
    modules = [f"re:{modules}"] if isinstance(modules, str) and modules != "all-linear" else listed(modules)
    every = ["all-linear"] * bool(keys.take("lora_target_linear") and (modules or parameters))
    keys.set(
        lora_targets=",".join([*parameters, *every, *modules]) or None, lora_dropout=keys.take("lora_dropout") or None
    )
    if whole := set(listed(keys.take("lora_modules_to_save"))):
        if whole not in ({"embed_tokens", "lm_head"}, {"score"}):
            keys.refuse(
                "lora_modules_to_save", "we train embed_tokens and lm_head together; name both", "train_embeddings"
            )
        keys.set(train_embeddings="lm_head" in whole or None)


def _tokens(keys: Keys) -> None:
    added = listed(keys.take("tokens"))
    with keys.inner("special_tokens", keys.take("special_tokens", {})) as special:
        added += listed(special.take("additional_special_tokens"))
        special.ignore(DATA, "pad_token unk_token")
        if any(re.search("#.*(format|text)=", name) for name in keys.result.values.get("data", ())):
            special.lack("set it in the model's tokenizer_config.json", "eos_token bos_token")
        special.ignore(
            "a chat's tokens are the template's, and the saved model stops at its end of turn", "eos_token bos_token"
        )
    keys.ignore("a chat's tokens are the template's, and the saved model stops at its end of turn", "eot_tokens")
    keys.set(add_tokens=added or None)


def _layout(keys: Keys) -> None:
    """Expert parallelism takes ranks of its own there, and here those of fsdp."""
    context = int(keys.take("context_parallel_size") or keys.take("sequence_parallel_degree", 1))
    experts, shards = int(keys.take("expert_parallel_size", 1)), keys.take("dp_shard_size")
    degrees = {"ddp": int(keys.take("dp_replicate_size", 1)), "ulysses" if keys.peek("deepspeed") else "ring": context}
    degrees |= {"tp": int(keys.take("tensor_parallel_size", 1)), "ep": experts}
    axes = [f"fsdp={int(shards) * experts}" if shards else "fsdp"]
    keys.set(layout=",".join(axes + [f"{axis}={degree}" for axis, degree in degrees.items() if degree > 1]))


def _memory(keys: Keys) -> None:
    checkpoints, offloads = keys.take("gradient_checkpointing"), keys.take("activation_offloading")
    place = "disk" if "disk" in f"{checkpoints}{offloads}" else "cpu" if offloads or checkpoints == "offload" else None
    keys.set(grad_checkpoint=bool(checkpoints) or None, activation_offload=place)
    stages = {"full_shard": None, "shard_grad_op": 2, "no_shard": 0}
    keys.set(zero=next((stages[name] for name in listed(keys.take("fsdp")) if name in stages), None))
    keys.ignore(WRAPPING, "fsdp_version fsdp_final_state_dict_type")
    given = {key.removeprefix("fsdp_"): value for key, value in keys.take("fsdp_config", {}).items()}
    with keys.inner("fsdp_config", given) as fsdp:
        fsdp.set(
            cpu_offload=fsdp.take("offload_params") or None,
            grad_checkpoint=fsdp.take("activation_checkpointing") or None,
        )
        fsdp.set(zero=fsdp.choose("sharding_strategy", stages, option="zero"))
        fsdp.set(zero=None if fsdp.take("reshard_after_forward", True) else 2)
        fsdp.ignore(
            WRAPPING, "version *state_dict_type auto_wrap_policy transformer_layer_cls_to_wrap cpu_* sync_module_states"
        )
        fsdp.ignore(WRAPPING, "use_orig_params limit_all_gathers *_prefetch min_num_params")


def _records(keys: Keys) -> None:
    values, epochs = keys.result.values, float(keys.peek("num_epochs", 1))
    trainer.length(keys, "num_epochs", 1)
    keys.set(out=keys.take("output_dir", "model-out"), keep=4, resume=keys.take("auto_resume_from_checkpoints"))
    for kind, default in (("save", 1), ("eval", None)):
        if kind == "eval" and not values.keys() & {"eval_data", "eval_fraction"}:
            keys.ignore("nothing is held out", "evals_per_epoch eval_steps eval_strategy")
            continue
        steps, times = keys.take(f"{kind}_steps"), keys.take(f"{kind}s_per_epoch")
        if times and "steps" in values:  # axolotl then spreads them over max_steps
            steps, times = math.ceil(values["steps"] / (times * epochs)), None
        trainer.every(keys, kind, steps, times or default)
    trainer.best(keys, "early_stopping_patience")
    keys.set(keep_best=bool(values.get("patience")) or None)
    project, team = keys.take("wandb_project"), keys.take("wandb_entity")
    keys.set(
        wandb=bool(keys.take("use_wandb", project)) or None, project=project and "/".join(filter(None, [team, project]))
    )
    keys.copy(run_name="wandb_name", tensorboard="use_tensorboard")
    keys.ignore(RECORDS, "wandb_* trackio_* *mlflow* *comet* *otel* swanlab_* eval_table_size eval_max_new_tokens")
    keys.ignore("a run stops if its loss is not finite, and at no other value", "loss_watchdog_*")


def _rest(keys: Keys) -> None:
    keys.ignore("a model loads as the class that it was published as", "processor_type")
    for plugin in listed(keys.take("plugins")):
        if any(f".{name}." in plugin for name in PLUGINS):
            keys.note(f"plugins ({plugin.rpartition('.')[2]})", KERNELS)
        else:
            keys.refuse("plugins", f"we lack {plugin}; remove it and its keys")
    keys.ignore(
        KERNELS,
        "attn_implementation *_attention flash_attn_* flex_attn_* liger_* "
        "cut_cross_entropy chunked_cross_entropy* tiled_mlp*",
    )
    keys.ignore(
        KERNELS,
        "use_kernels use_*moe experts_implementation fused_attn_kernel *_attn_impl "
        "*_grouped_mode heads_k_stride ring_attn_func",
    )
    keys.ignore(
        WRAPPING, "experimental_skip_move_to_device strict low_cpu_mem_usage gc_steps save_first_step test_value"
    )
    keys.lack("run shardwright quantize first, and train its result with --keep-quantized", "qat")
    keys.lack("train in bfloat16, and then run shardwright quantize", "fp8 fp8_* nvfp4_merge_aware llmcompressor")
    keys.lack("remove it", "relora* lisa_* loraplus_* lr_groups embedding_lr* peft_trainable_token_indices")
