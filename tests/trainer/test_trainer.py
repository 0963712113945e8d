"""`sw.Trainer` on two ranks, against transformers' in one process."""

import peft
import pytest
import transformers

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from tests.support import adapters, oracle, preferences, tiny
from tests.support.equal import assert_close
from tests.support.trainer import padding, rows, script


def ours(folder, layout, out, adapter=None, kind=None, **options):
    """With the rows a step of the script in one process."""
    model = sw.load(folder, layout, "float32", adapter=adapter)
    options = {"gradient_accumulation_steps": 2 // sw.data_rank(model)[1]} | options
    logged, seen, trainer = script(kind or sw.Trainer, model, out, **options)
    trainer.save_model()
    return logged, seen


@pytest.fixture(scope="module")
def stock(folder_of, tmp_path_factory):
    return script(transformers.Trainer, oracle.load(folder_of()), tmp_path_factory.mktemp("stock"))


def assert_same_model(opened, trainer):
    assert_close(*(one.eval()(**tiny.plain()).logits for one in (opened, trainer.model)), "logits", tolerance=1e-3)


@pytest.mark.parametrize(
    "layout", [x if x in ("fsdp", "pp", "tpsp") else pytest.param(x, marks=pytest.mark.thorough) for x in RANK_AXES]
)
@pytest.mark.sample(1)
def test_a_script_logs_and_saves_what_the_stock_trainer_does(on_ranks, folder_of, tmp_path, stock, layout):
    for logged, seen in on_ranks(2, ours, folder_of(), layout, tmp_path):
        assert (logged, seen) == (pytest.approx(stock[0], rel=2e-4, abs=1e-5), stock[1])
    for folder in (tmp_path, tmp_path / "checkpoint-6"):
        assert_same_model(oracle.load_whole(folder), stock[2])


def test_a_run_resumes_within_an_epoch_on_another_layout(on_ranks, folder_of, tmp_path, stock):
    on_ranks(2, ours, folder_of(), "tp", tmp_path / "a")
    options = {
        "resume": str(tmp_path / "a/checkpoint-4"),
        "gradient_accumulation_steps": 2,
    }  # with twice the data ranks
    logged, seen = on_ranks(2, ours, folder_of(), "fsdp", tmp_path / "b", **options)[0]
    assert (logged, seen) == (pytest.approx(stock[0], rel=2e-4, abs=1e-5), [5, 6, "saved"])


@pytest.mark.parametrize(("count", "drop_last"), [(24, False), (15, True)])
def test_per_device_means_each_data_rank_as_under_torchrun(on_ranks, folder_of, tmp_path, count, drop_last):
    def main(folder):
        options = {"gradient_accumulation_steps": 2, "dataloader_drop_last": drop_last, "num_train_epochs": 2}
        options |= {"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(
            str(tmp_path), per_device_train_batch_size=3, learning_rate=1e-2, **options
        )
        found = []
        for kind, model in (
            (transformers.Trainer, oracle.load(folder)),
            (sw.Trainer, sw.load(folder, "fsdp", "float32")),
        ):
            (trainer := kind(model, arguments, padding, rows(count, 0))).train()
            found.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        assert trainer.args.gradient_accumulation_steps == 2
        return found

    theirs, found = on_ranks(2, main, folder_of())[0]
    assert len(theirs) == 2 * (count // 12)
    assert found == pytest.approx(theirs, rel=2e-4)


def test_trls_trainers_and_configs_are_refused_with_the_command_that_does_their_job(on_ranks, tmp_path):
    def main(folder):
        import datasets
        import trl

        model, pairs = sw.load(folder, "fsdp", "float32"), datasets.Dataset.from_list(preferences.rows("text"))
        options = {"output_dir": str(tmp_path), "bf16": False, "use_cpu": True, "report_to": []}
        with pytest.raises(sw.ShardwrightError, match="--objective sft"):
            sw.Trainer(model, trl.SFTConfig(**options))
        with pytest.raises(sw.ShardwrightError, match=r"DPOTrainer.*--objective dpo"):
            trl.DPOTrainer(model, args=trl.DPOConfig(**options), train_dataset=pairs)
        with pytest.raises(sw.ShardwrightError, match=r"SFTTrainer.*--objective sft"):
            trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=datasets.Dataset.from_dict({"text": ["a b"]}))

    on_ranks(2, main, preferences.model(tmp_path / "model"))


def test_dropout_goes_on_where_it_stopped(folder_of, tmp_path):
    folder = folder_of("gpt2", resid_pdrop=0.3)
    whole = ours(folder, "fsdp", tmp_path / "a")[0]
    assert ours(folder, "fsdp", tmp_path / "b", resume=str(tmp_path / "a/checkpoint-2"))[0] == whole


def test_an_adapter_with_checkpointing_ends_as_the_best_model(on_ranks, folder_of, tmp_path):
    options = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    options |= {"gradient_checkpointing": True}
    model = adapters.make(oracle.load(folder_of()), tmp_path / "start")
    expected, _, trainer = script(transformers.Trainer, model, tmp_path / "stock", **options)
    logged, _ = on_ranks(2, ours, folder_of(), "fsdp", tmp_path / "ours", tmp_path / "start", **options)[0]
    assert logged == pytest.approx(expected, rel=2e-4, abs=1e-5)
    assert [path.name for path in (tmp_path / "ours").glob("checkpoint-*")] == [
        f"checkpoint-{trainer.state.best_global_step}"
    ]
    assert trainer.state.best_global_step < 6
    assert_same_model(peft.PeftModel.from_pretrained(oracle.load(folder_of()), tmp_path / "ours"), trainer)


@pytest.mark.parametrize(
    ("family", "layout", "collator"),
    [("qwen3_moe", "ep=2", None), ("llama", "ring", transformers.DataCollatorWithFlattening())],
)
def test_the_routers_loss_and_flattened_batches_are_the_stock_trainers(
    on_ranks, folder_of, tmp_path, family, layout, collator
):
    options = {"eval_strategy": "no", "save_strategy": "no", "max_steps": 3} | (
        {"collator": collator} if collator else {}
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(family))
    expected = script(transformers.Trainer, model, tmp_path / "stock", **options)[0]
    assert on_ranks(2, ours, folder_of(family), layout, tmp_path, **options)[0][0] == pytest.approx(expected, rel=2e-4)


def test_a_subclass_may_build_on_the_loss(on_ranks, folder_of, tmp_path):
    def doubling(base):
        class Doubling(base):
            def compute_loss(self, *args, **kwargs):
                return 2 * super().compute_loss(*args, **kwargs)

        return Doubling

    options = {"eval_strategy": "no", "save_strategy": "no", "max_steps": 3}
    expected = script(doubling(transformers.Trainer), oracle.load(folder_of()), tmp_path / "stock", **options)[0]
    found = on_ranks(
        2, lambda folder: ours(folder, "fsdp", tmp_path, kind=doubling(sw.Trainer), **options), folder_of()
    )
    assert found[0][0] == pytest.approx(expected, rel=2e-4)


def test_an_eight_bit_optimizer_is_ours(on_ranks, folder_of, tmp_path):
    folder, options = folder_of(hidden_size=72, intermediate_size=131), {"optim": "adamw_8bit", "max_steps": 4}
    expected = script(transformers.Trainer, oracle.load(folder), tmp_path / "stock", **options)[0]
    logged = on_ranks(2, ours, folder, "fsdp", tmp_path, **options)[0][0]
    assert logged["loss", 4] == pytest.approx(expected["loss", 4], rel=2e-3)


@pytest.mark.parametrize("layout", ["fsdp", "ddp", "pp"])
def test_the_stock_trainer_names_ours(on_ranks, folder_of, tmp_path, layout):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match=r"sw\.Trainer"):
            ours(folder, layout, tmp_path, kind=transformers.Trainer, use_cpu=layout == "ddp")

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing_factor": 0.1}, "does not take label_smoothing_factor"),
        ({"bf16": True, "use_cpu": True}, 'load it with dtype="bfloat16"'),
        ({"resume": "nowhere"}, "has no trainer_state.json"),
        ({"collator": lambda rows: tiny.plain()}, "the batch has no labels"),
    ],
)
def test_what_would_differ_is_refused(folder_of, tmp_path, options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        ours(folder_of(), "fsdp", tmp_path, **options)


def test_the_private_methods_that_we_override_are_still_transformers():
    own = {name for kind in sw.Trainer.__mro__[:2] for name, value in vars(kind).items() if callable(value)}
    assert own - set(dir(transformers.Trainer)) == {"_read"}
