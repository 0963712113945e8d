"""What a run writes: nothing of the user's is lost, nothing stale stays, and what is saved is what was trained."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

import shardwright as sw
from shardwright.errors import JobError, ShardwrightError
from shardwright.jobs.train.output import checkpoints
from shardwright.runtime import output
from shardwright.step import training
from shardwright.weights import writing
from tests.support import jobs, oracle, templates, tiny
from tests.support.equal import assert_close
from tests.support.options import export

STORED = Path(__file__).parents[2] / "stored"


def run(folder, out, data="random", **options):
    options = {"length": 16, "batch_size": 2, "learning_rate": 0.01, "steps": 2} | options
    return sw.train(folder, data, out=out, dtype="float32", **options)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def jobs_to(folder_of, tmp_path):
    """Every job that writes a model, as a function of its folder and --overwrite."""
    run(folder_of(), tmp_path / "run", save_every=2)
    return {
        "train": lambda out, again=False: run(folder_of(), out, overwrite=again),
        "quantize": lambda out, again=False: sw.quantize(STORED / "model", method="rtn", out=out, overwrite=again),
        "export": lambda out, again=False: export(tmp_path / "run/checkpoint-2", out, overwrite=again),
    }


def test_a_folder_has_one_owner_at_a_time_and_a_dead_one_holds_nothing(jobs_to, folder_of, tmp_path):
    out, model = tmp_path / "new" / "out", sw.load(folder_of())
    with output.owning(out), ThreadPoolExecutor(1) as other:
        for job in (*jobs_to.values(), lambda out: sw.save(model, out)):
            with pytest.raises(ShardwrightError, match="another run is writing"):
                other.submit(job, out).result()
    assert not (tmp_path / "new").exists()
    program = "import os, sys, pathlib; from shardwright.runtime import output\n"
    program += "with output.owning(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program, out]).returncode == -9
    jobs_to["train"](out)
    assert not (out / output.LOCK).exists()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS], ids=["NFS", "Lustre"])
def test_a_file_system_without_locks_has_one_owner_too(tmp_path, monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    def own():
        with output.owning(tmp_path):
            pass

    monkeypatch.setattr("fcntl.flock", unsupported)
    with output.owning(tmp_path), ThreadPoolExecutor(1) as other:
        refusal = str(other.submit(own).exception())
        assert "another run is writing" in refusal
        assert f"remove {tmp_path / '.shardwright.lock.owner'}" in refusal
    if not (child := os.fork()):
        with output.owning(tmp_path):
            os._exit(0)
    os.waitpid(child, 0)
    own()
    assert not os.listdir(tmp_path)


def test_a_model_that_another_host_has_saved_meanwhile_stays_and_so_does_ours(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as where each host's locks are its own
    with output.owning(tmp_path), ThreadPoolExecutor(1) as other:
        other.submit(sw.save, sw.load(folder_of("mistral")), tmp_path).result()
        with pytest.raises(ShardwrightError, match="another job has saved a model"):
            sw.save(sw.load(folder_of()), tmp_path)
    (ours,) = tmp_path.glob("unpublished-*")
    assert [oracle.load_whole(folder).config.model_type for folder in (tmp_path, ours)] == ["mistral", "llama"]


def test_only_exact_names_are_a_models(folder_of, tmp_path):
    mine = ["vocabulary_quiz.json", "reward.model", "tokenizer_trials/a.csv", "my_processor_config.json", "train.py"]
    mine += [".partial-download/a", "chat_template_old.jinja"]
    shutil.copytree(folder_of(), source := tmp_path / "source")
    run(source, out := tmp_path / "out", save_every=2)
    for file in (folder / name for folder in (source, out) for name in (*mine, "checkpoint-2/notes.txt")):
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(file.is_relative_to(out)))
    run(source, out, overwrite=True)
    assert sorted(name for name, held in contents(out).items() if held in (b"True", b"False")) == sorted(
        [*mine, "from-checkpoint-2/notes.txt"]
    )
    assert b"False" not in contents(out).values()
    (out / "vocab.txt").write_text("some words")
    with pytest.raises(ShardwrightError, match="is the run's data"):
        run(source, out, str(out / "vocab.txt"), overwrite=True)


def test_a_model_and_an_adapter_do_not_replace_each_other(folder_of, tmp_path):
    models = {"model": sw.load(folder_of()), "adapter": sw.load(folder_of(), adapter=peft.LoraConfig(r=2))}
    for name, model in models.items():
        sw.save(model, tmp_path / name)
    before = contents(tmp_path)
    for name, model in zip(reversed(models), models.values(), strict=True):
        with pytest.raises(ShardwrightError, match="save to another folder"):
            sw.save(model, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_full_disk_is_a_message_when_an_adapter_or_a_tokenizer_is_written(folder_of, tmp_path):
    sw.save(model := sw.load(folder_of(), adapter=peft.LoraConfig(r=64)), tmp_path / "adapter")
    small, tokenizer = sw.load(folder_of(), adapter=peft.LoraConfig(r=1)), tiny.tokenizer()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for job in (
        lambda: export(tmp_path / "adapter", tmp_path / "out"),
        lambda: sw.save(model, tmp_path / "out"),
        lambda: sw.save(small, tmp_path / "out", tokenizer=tokenizer),
    ):
        with pytest.raises(ShardwrightError, match="File too large"), ExitStack() as stack:
            stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, before)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
            job()


def test_the_users_files_are_replaced_only_when_asked_and_then_nothing_stale_stays(jobs_to, tmp_path):
    stale = ("config.json", "tokenizer.json", "recipe.yaml", "chat_template.jinja", "adapter_model.safetensors")
    for kind, job in jobs_to.items():
        (out := tmp_path / kind).mkdir()
        for name in ("notes.txt", "tokenizer_notes.md", *stale):
            (out / name).write_text("mine")
        for name in stale:
            (alone := tmp_path / f"{kind} {name}").mkdir()
            (alone / name).write_text("mine")
            with pytest.raises(ShardwrightError, match="pass --overwrite"):
                job(alone)
            assert contents(alone) == {name: b"mine"}
        job(out, True)
        assert [name for name, held in sorted(contents(out).items()) if held == b"mine"] == [
            "notes.txt",
            "tokenizer_notes.md",
        ]


def test_an_old_run_stays_until_the_new_is_whole_and_another_tools_checkpoint_always(folder_of, tmp_path, monkeypatch):
    run(folder_of(), tmp_path, save_every=1)
    (tmp_path / "checkpoint-4").mkdir()
    (tmp_path / "checkpoint-4" / "trainer_state.json").write_text("{}")
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "clip_grad_norm", lambda *_: 1 / 0)
        run(folder_of(), tmp_path, overwrite=True, seed=1)
    with pytest.raises(ShardwrightError, match="checkpoint-4, which another tool wrote"):
        run(folder_of(), tmp_path, overwrite=True, steps=4, save_every=2)
    assert contents(tmp_path) == before
    run(folder_of(), tmp_path, overwrite=True, steps=3, save_every=3, lora=2)
    assert sorted(path.name for path in tmp_path.glob("*") if path.is_dir()) == ["checkpoint-3", "checkpoint-4"]
    assert not {"model.safetensors", "config.json"} & contents(tmp_path).keys()


@pytest.mark.parametrize("moves", range(1, 9))
def test_a_swap_that_a_kill_cut_short_is_finished_by_the_next_owner(tmp_path, monkeypatch, moves):
    def publish(**files):
        with output.owning(tmp_path / "out") as owner, owner.staged() as folder:
            for name, text in files.items():
                (folder / name).write_text(text)

    publish(a="old", b="old")
    real, count = Path.rename, iter(range(99))

    def rename(source, target):
        if next(count) == moves:
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
        return real(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    publish(a="new", c="new")
    monkeypatch.undo()
    if (tmp_path / "killed").exists():
        with output.owning(tmp_path / "killed"):
            pass
        assert contents(tmp_path / "killed") == contents(tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"a", "c", output.MANIFEST}


def test_save_keeps_the_users_tokenizer_and_replaces_its_own(tmp_path):
    for name, template in (("first", "one"), ("second", None)):
        tiny.model().save_pretrained(tmp_path / name)
        templates.tokenizer_for(template).save_pretrained(tmp_path / name)
        sw.save(model := sw.load(tmp_path / name), tmp_path / "out")
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
        assert tokenizer.chat_template == template
    tokenizer.add_tokens(["<tide>"])
    tokenizer.save_pretrained(tmp_path / "out")
    for _ in range(2):
        sw.save(model, tmp_path / "out")
        assert "<tide>" in AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()


def test_a_lora_run_knows_its_base_and_a_resumed_one_its_options(folder_of, tmp_path):
    base, out = shutil.copytree(folder_of(), tmp_path / "base"), tmp_path / "out"
    whole = run(base, None, lora=2, steps=4, warmup=2, schedule="constant", weight_decay=0.1).losses
    run(base, out, lora=2, merge=True, save_every=2, warmup=2, schedule="constant", weight_decay=0.1)
    merged = (out / "model.safetensors").read_bytes()
    with pytest.raises(ShardwrightError, match="has other weights"):
        run(out, None, resume_from=str(out / "checkpoint-2"), steps=4)
    with pytest.raises(ShardwrightError, match="has another rms_norm_eps"):
        run(folder_of(rms_norm_eps=0.1), out, resume=True, steps=4)
    assert run(base, out, resume=True, steps=4).losses == pytest.approx(whole[2:])
    assert (out / "model.safetensors").read_bytes() != merged
    assert list(checkpoints(out)) == [2, 4]
    export(out / "checkpoint-4", base, merge=True, overwrite=True)
    with pytest.raises(ShardwrightError, match="has other weights"):
        export(out / "checkpoint-4", tmp_path / "twice", merge=True)


@pytest.mark.parametrize("lost", ["state.json", "values.pt", "shard-00001-model-00001-of-00001.safetensors"])
@pytest.mark.sample(1)
def test_resuming_follows_the_newest_history_and_names_the_last_sound_checkpoint(folder_of, tmp_path, lost):
    run(folder_of(), tmp_path, steps=6, save_every=2)
    run(folder_of(), tmp_path, resume_from=str(tmp_path / "checkpoint-2"), steps=3, seed=0, learning_rate=0.5)
    assert len(run(folder_of(), tmp_path, resume=True, steps=7, save_every=7).losses) == 4
    (tmp_path / "checkpoint-7" / lost).unlink()
    with pytest.raises(ShardwrightError, match=r"is damaged.*--resume-from (\S+checkpoint-3),") as refusal:
        run(folder_of(), tmp_path, resume=True, steps=8)
    advised = str(refusal.value).split("--resume-from ")[1].split(",")[0]
    assert run(folder_of(), tmp_path, resume=True, resume_from=advised, steps=7).step == 7
    assert run(folder_of(), tmp_path, resume=True, steps=8).step == 8


def test_a_folder_of_the_first_release_resumes_and_is_overwritten(tmp_path):
    out = shutil.copytree(STORED / "model", tmp_path / "out")
    shutil.copytree(STORED / "runs-1" / "ids", out / "checkpoint-2")
    data, unsaid = str(STORED / "runs-1" / "ids.jsonl"), dict.fromkeys(["length", "steps"])
    assert run(STORED / "model", out, data, resume=True, **unsaid).step == 4
    assert (out / "model.safetensors").read_bytes() != (STORED / "model" / "model.safetensors").read_bytes()
    run(STORED / "model", out, overwrite=True)
    assert checkpoints(out) == {}


def test_weights_that_are_not_finite_and_a_full_disk_fail_the_run(folder_of, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(JobError, match="left weights that are not finite"):
        patch.setattr("shardwright.jobs.train.state.rate_factor", lambda *_: float("inf"))
        run(folder_of(), tmp_path, steps=1, save_every=1)
    assert not list(tmp_path.rglob("*.safetensors"))
    monkeypatch.setattr(writing.Shards, "add", full)
    with pytest.raises(JobError, match=r"No space left.*checkpoint-2 is whole"):
        run(folder_of(), tmp_path, save_every=2)


def test_a_rising_held_out_loss_is_a_warning_and_keep_best_saves_the_lowest(folder_of, tmp_path, caplog):
    ids = tiny.ids(1, 16)[0]
    for name, row in (("a", ids), ("b", torch.cat([ids[:9], tiny.ids(1, 7, 1)[0]]))):
        (tmp_path / name).write_text(json.dumps({"input_ids": row.tolist()}))
    options = {"eval_data": str(tmp_path / "b"), "eval_every": 1, "keep_best": True, "learning_rate": 0.03}
    report = run(folder_of(), tmp_path / "out", str(tmp_path / "a"), steps=40, **options)
    losses = {step: figures["loss"] for step, figures in report.eval_figures.items()}
    assert min(losses.values()) < losses[0] < losses[40]
    assert "above the" in caplog.text
    held_out = torch.tensor([json.loads((tmp_path / "b").read_text())["input_ids"]])
    assert_close(oracle.load(tmp_path / "out")(held_out, labels=held_out).loss, min(losses.values()), "loss")
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]


@pytest.mark.thorough
def test_a_run_outlives_the_reader_of_its_log_and_saves_at_a_hang_up(folder_of, tmp_path):
    # The tests themselves may run under nohup, which the job would inherit and honour.
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with jobs.running(*jobs.command(folder_of(), tmp_path, "--steps", 10**6), **options) as process:
        process.stdout.close()
        process.stderr.close()
        jobs.wait_for(lambda: 3 in jobs.losses(tmp_path), process)
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(60) == 143
    assert list(checkpoints(tmp_path)) == [max(jobs.losses(tmp_path))]


@pytest.mark.parametrize("layout", ["fsdp", "pp"])
def test_a_merge_has_the_adapters_of_fused_experts(on_ranks, folder_of, tmp_path, layout):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    folder = folder_of("qwen2_moe", **sizes, shared_expert_intermediate_size=16, intermediate_size=8)
    on_ranks(2, run, folder, tmp_path, lora=2, merge=True, save_every=2, learning_rate=0.1, layout=layout)
    export(tmp_path / "checkpoint-2", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path / "adapter")
    assert any("experts.lora_B" in name and p.any() for name, p in adapted.named_parameters())
    assert_close(oracle.load(tmp_path)(tiny.ids(2, 9)).logits, adapted(tiny.ids(2, 9)).logits, "logits")


def test_an_adapter_carries_embeddings_that_were_resized(folder_of, tmp_path):
    def grown():
        (model := oracle.load(folder_of())).resize_token_embeddings(140, mean_resizing=False)
        return model

    model = sw.parallelize(peft.get_peft_model(grown(), peft.LoraConfig(r=2, target_modules=["q_proj"])))
    sw.save(model, tmp_path)
    batch = {"input_ids": torch.tensor([[5, 135, 9]])}
    assert_close(peft.PeftModel.from_pretrained(grown(), tmp_path)(**batch).logits, sw.logits(model, batch), "logits")


def test_the_saved_config_has_the_sources_keys_with_true_values(folder_of, tmp_path):
    source = shutil.copytree(folder_of(tie_word_embeddings=False), tmp_path / "source")
    values = json.loads((source / "config.json").read_text())
    del values["rope_parameters"], values["dtype"]
    older = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "bfloat16"}
    (source / "config.json").write_text(json.dumps(values | older | {"tie_word_embeddings": True}))
    run(source, tmp_path / "out", rope_theta=9e5)
    saved = json.loads((tmp_path / "out" / "config.json").read_text())
    assert [saved[key] for key in ("rope_theta", "torch_dtype", "tie_word_embeddings")] == [9e5, "float32", False]
    assert saved["rope_scaling"].items() >= older["rope_scaling"].items()
    assert (
        AutoConfig.from_pretrained(tmp_path / "out").rope_parameters.items() >= {"rope_theta": 9e5, "factor": 2}.items()
    )
