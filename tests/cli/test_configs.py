"""`--config` with the files of axolotl and LlamaFactory."""

import json
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.cli import config
from shardwright.cli.train import Flags
from tests.support import cli, online
from tests.support.preferences import assistant, user, written

AXOLOTL = {
    "base_model": "whalers/pequod",
    "datasets": [{"path": "whalers/logs", "type": "chat_template", "split": "train[:20%]", "field_messages": "dialog"}],
    "sequence_len": 64,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": "2e-4",
    "wandb_project": None,
}
FACTORY = {"model_name_or_path": "whalers/pequod", "dataset": "logs", "output_dir": "out", "template": "llama3"}
INFO = {"logs": {"file_name": "logs.json", "columns": {"prompt": "question", "response": "reply"}}}


def resolved(folder, content, **flags):
    (file := folder / "run.yaml").write_text(yaml.safe_dump(content))
    (folder / "dataset_info.json").write_text(json.dumps(INFO))
    return Flags.of(config.merged(str(file), flags, mistakes := []), mistakes)


@pytest.mark.parametrize(
    ("base", "keys", "expected"),
    [
        (
            AXOLOTL,
            {},
            {"accumulation_steps": 4, "micro_batch_size": 2, "packing": False, "long_rows": "drop", "seed": 42},
        ),
        (AXOLOTL, {}, {"data": ["whalers/logs:train[:20%]#messages=dialog,tools=tools,system=system,images=images"]}),
        (
            AXOLOTL,
            {"dp_shard_size": 2, "expert_parallel_size": 2, "context_parallel_size": 4},
            {"layout": "fsdp=4,ring=4,ep=2"},
        ),
        (
            AXOLOTL,
            {"max_steps": 100, "num_epochs": 2, "val_set_size": 0.1, "evals_per_epoch": 5},
            {"steps": 100, "eval_every": 10},
        ),
        (
            AXOLOTL,
            {"cosine_min_lr_ratio": 0.1, "warmup_steps": 7},
            {"min_learning_rate": pytest.approx(2e-5), "warmup": 7},
        ),
        (AXOLOTL, {"lr_scheduler": "constant", "warmup_ratio": 0.1}, {"schedule": "constant", "warmup": 0}),
        (
            AXOLOTL,
            {"adapter": "qlora", "lora_r": 8, "peft_use_dora": True, "lora_target_modules": ".*q_proj"},
            {"qlora": True, "dora": True, "lora_targets": "re:.*q_proj"},
        ),
        (
            AXOLOTL,
            {"fsdp_config": {"fsdp_offload_params": True, "reshard_after_forward": False}},
            {"cpu_offload": True, "zero": 2},
        ),
        (
            AXOLOTL,
            {"rl": "grpo", "trl": {"reward_funcs": ["my.rewards.short"], "num_generations": 4}},
            {"reward": ["my/rewards.py:short"], "generations": 4},
        ),
        (
            AXOLOTL,
            {"rl": "ipo", "rl_beta": 0.2, "wandb_project": "p", "wandb_entity": "t"},
            {"loss_type": "ipo", "beta": 0.2, "project": "t/p", "wandb": True},
        ),
        (
            FACTORY,
            {},
            {
                "lora": 8,
                "epochs": 3,
                "schedule": "linear",
                "warmup": 0,
                "learning_rate": 5e-5,
                "micro_batch_size": 8,
                "resume": True,
            },
        ),
        (
            FACTORY,
            {"deepspeed": "examples/deepspeed/ds_z2_offload_config.json", "finetuning_type": "full"},
            {"zero": 2, "cpu_offload": True, "lora": None},
        ),
        (
            FACTORY,
            {"val_size": 100, "eval_strategy": "epoch", "max_samples": 9},
            {"eval_fraction": 100, "evals_per_epoch": 1},
        ),
        (
            FACTORY,
            {"val_size": 9, "eval_strategy": "steps", "logging_steps": 10, "early_stopping_steps": 3},
            {"eval_every": 10, "patience": 3},
        ),
        (
            FACTORY,
            {"val_size": 9, "load_best_model_at_end": True, "metric_for_best_model": "eval_accuracy"},
            {"best_by": "max:token_accuracy"},
        ),
        (
            FACTORY,
            {"dataset": "logs,logs", "mix_strategy": "interleave_under", "max_steps": 5},
            {"data_weights": "1,1"},
        ),
        (AXOLOTL, {"max_steps": 10000}, {"warmup": 0.01}),
    ],
)
def test_a_key_has_the_meaning_that_it_has_in_its_tool(tmp_path, base, keys, expected):
    options = resolved(tmp_path, base | keys)
    assert {name: getattr(options, name) for name in expected} == expected


def test_all_that_is_refused_and_all_that_has_no_effect_is_in_one_message(tmp_path):
    keys = {"qat": {"group_size": 32}, "sequence_lem": 9, "tf32": True, "optimizer": "lion", "weight_decay": "much"}
    keys |= {"datasets": [{"path": "a/b", "type": "jeopardy"}]}
    with pytest.raises(sw.ShardwrightError) as caught:
        resolved(tmp_path, AXOLOTL | keys)
    for part in (
        "qat: we lack",
        "did you mean sequence_len?",
        "tf32: we choose",
        "or pass --optimizer",
        "--weight-decay is much",
        "datasets[0].type",
    ):
        assert part in str(caught.value)


def test_the_command_line_wins_and_settles_a_key_that_would_be_refused(tmp_path):
    keys = {"datasets": [{"path": "a/b", "type": "jeopardy"}], "num_epochs": 2}
    options = resolved(tmp_path, AXOLOTL | keys, data=["mine.jsonl"], steps=3, batch_size=5)
    assert (options.data, options.steps, options.epochs, options.accumulation_steps) == (["mine.jsonl"], 3, None, None)


VALUES = st.recursive(
    st.sampled_from([0, -1, 1.5, True, "", "x", "a,b"]),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(["path", "type", "x"]), x, max_size=2),
    max_leaves=3,
)
KEYS = """datasets test_datasets trl rl fsdp fsdp_config deepspeed special_tokens plugins adapter lora_target_modules
    max_steps save_steps eval_steps num_epochs micro_batch_size dataset dataset_dir stage
    lr_scheduler_kwargs report_to packing tokens
    unfrozen_parameters chat_template lora_target model_config val_set_size saves_per_epoch base_model"""


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([AXOLOTL, FACTORY]), st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=3))
def test_no_value_of_a_key_gives_a_traceback(tmp_path_factory, base, keys):
    try:
        command = resolved(tmp_path_factory.getbasetemp(), base | keys).as_command("train")
    except sw.ShardwrightError as error:
        assert str(error)
    else:
        assert command.startswith("shardwright train")


@pytest.mark.parametrize("tool", ["axolotl", "LlamaFactory"])
@pytest.mark.thorough
def test_a_config_runs_as_the_command_that_it_prints(tmp_path, tool):
    model, shared = online.model_in(tmp_path / "model"), {"gradient_accumulation_steps": 2, "output_dir": "first"}
    written(tmp_path / "chats.jsonl", [{"dialog": [user(f"{n}?"), assistant(f"{n}!")]} for n in range(12)])
    written(tmp_path / "logs.json", [{"question": f"{n}?", "reply": f"{n}!"} for n in range(12)])
    if tool == "axolotl":
        data = [{"path": "chats.jsonl", "ds_type": "json", "type": "chat_template", "field_messages": "dialog"}]
        content = AXOLOTL | {"base_model": model, "datasets": data, "chat_template": "chatml"}
    else:
        content = FACTORY | {"model_name_or_path": model, "per_device_train_batch_size": 2, "num_train_epochs": 1}
    resolved(tmp_path, content | shared | {"logging_steps": 5})
    done = cli.run("train", "--config", "run.yaml", "--json", cwd=tmp_path)
    assert "logging_steps: every step is recorded" in done.stderr and (losses := json.loads(done.stdout)["losses"])
    printed = cli.run("train", "--config", "run.yaml", "--dry-run", cwd=tmp_path).stdout.strip()
    assert f"this run of {tool} is: {printed}" in done.stderr and len(losses) == 12 // (2 * 2)
    assert cli.report(*shlex.split(printed.replace("first", "second"))[1:], cwd=tmp_path)["losses"] == losses


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (AXOLOTL | {"adapter": "lora", "lora_alpha": 16}, "lora_r"),
        (AXOLOTL | {"micro_batch_size": "auto"}, "micro_batch_size"),
        (AXOLOTL | {"metric_for_best_model": "eval_a_loss"}, "metric_for_best_model"),
        (FACTORY | {"mix_strategy": "interleave_over"}, "mix_strategy"),
    ],
)
def test_a_key_that_would_change_its_meaning_is_refused_and_no_other_is(tmp_path, content, key):
    with pytest.raises(sw.ShardwrightError, match=f"1 of its keys cannot be honoured:\\s+{key}: "):
        resolved(tmp_path, content)


def test_overwrite_on_the_command_line_wins_over_the_files_resume(tmp_path):
    assert not resolved(tmp_path, FACTORY, overwrite=True).resume
