"""GRPO and on-policy distillation: TRL's numbers, and one run under any layout."""

import math
import signal
import threading
import time
from unittest.mock import patch

import numpy as np
import pytest
import torch

import shardwright as sw
from shardwright.errors import JobError
from shardwright.families import routing
from shardwright.generate import sampler
from shardwright.jobs.train.online import tasks
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from shardwright.step import shares
from shardwright.step.schedule import Schedule
from tests.support import cli, online, oracle, preferences
from tests.support.equal import assert_close
from tests.support.online import SMALL, assert_as_trl, evenness, lines, model_in, seen, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore")
GRPO = SMALL | {"objective": "grpo"}
VARIANTS = {
    "defaults": {},
    "beta": {"beta": 0.3, "iterations": 2, "temperature": 0.7, "reward_weights": "1,0.5"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "iterations": 3, "epsilon_high": 0.28},
    "sequence": {"importance_sampling_level": "sequence", "loss_type": "grpo", "iterations": 2, "epsilon": 0.1},
    "truncated": {
        "mask_truncated_completions": True,
        "scale_rewards": "batch",
        "importance_sampling_level": "sequence",
    },
}


VARIANTS["sequence"]["learning_rate"] = 1e-4


def as_config(options):
    config = {"num_iterations" if name == "iterations" else name: value for name, value in options.items()}
    return config | ({"reward_weights": [1, 0.5]} if "reward_weights" in config else {})


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("defaults", "fsdp"), ("beta", "tp"), ("dr_grpo", "pp"), ("sequence", "ring"), ("truncated", "ulysses")],
)
@pytest.mark.sample(1)
def test_losses_and_gradients_are_trls(on_ranks, tmp_path, variant, layout):
    folder, options = model_in(tmp_path / "model"), VARIANTS[variant]
    found = on_ranks(2, seen, folder, layout=layout, micro_batch_size=5, out=tmp_path / "out", **options)[0]
    assert_as_trl(found, folder, tmp_path / "trl", **as_config(options))
    (figures,) = lines(tmp_path / "out" / "metrics.jsonl")
    assert figures["sampler_gap"] < 1e-5 and figures.get("clipped", 1) > 0 and figures.get("kl", 1) > 0


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("qwen3", "fsdp", {"lora": 2, "beta": 0.3, "iterations": 2, "learning_rate": 0.03}),
        ("qwen3_moe", "ep", {"grad_checkpoint": True}),
        ("qwen3_5_text", "ring", {}),
    ],
)
@pytest.mark.sample(1)
def test_adapters_experts_and_hybrids_are_trls(on_ranks, tmp_path, family, layout, options):
    folder, out = model_in(tmp_path / "model", family), tmp_path / "out"
    found = on_ranks(2, seen, folder, layout=layout, out=out, **options)[0]
    config = as_config({name: options[name] for name in options.keys() & {"beta", "iterations"}})
    assert_as_trl(found, folder, tmp_path / "trl", lora="lora" in options and out, **config)


def test_qlora_samples_from_the_weights_that_it_trains(tmp_path):
    folder = model_in(tmp_path / "model", hidden_size=64, intermediate_size=64)
    seen(folder, qlora=True, lora=2, beta=0.1, steps=2, learning_rate=0.03, out=tmp_path / "out")
    first, second = lines(tmp_path / "out" / "metrics.jsonl")
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-5 and first["kl"] < 1e-9 < 1e-4 < second["kl"]


@pytest.mark.parametrize(("layout", "padding"), [("fsdp", 0), ("tp", 0), ("pp", 0), ("tp", 7), ("ring", -7)])
@pytest.mark.sample(1)
def test_on_policy_distillation_is_trls_also_if_a_vocabulary_is_padded(on_ranks, tmp_path, layout, padding):
    student, teacher = model_in(tmp_path / "student"), model_in(tmp_path / "teacher", "gemma2", 1)
    grown = oracle.load(teacher if padding > 0 else student)
    size, folders = grown.config.vocab_size, [student, teacher]
    if padding:
        grown.resize_token_embeddings(size + abs(padding), mean_resizing=False)
        folders[padding > 0] = model_in(tmp_path / "padded")
        grown.save_pretrained(folders[padding > 0])
    options = {"objective": "distill", "on_policy": True, "generations": None, "temperature": 0.8, "layout": layout}
    found = on_ranks(2, seen, folders[0], teacher=folders[1], **options)[0]
    for loss, tensors in found.updates if padding < 0 else ():
        weight, grad = tensors["model.embed_tokens.weight"]
        assert loss > 0 and not grad[size:].any()
        tensors["model.embed_tokens.weight"] = weight[:size], grad[:size]
    assert_as_trl(found, student, tmp_path / "trl", teacher=teacher, temperature=0.8)


def test_a_run_is_the_same_under_any_layout_and_across_a_resume(on_ranks, tmp_path):
    folder, options = model_in(tmp_path / "model"), {"batch_size": 2, "beta": 0.1, "eval_data": online.rows(["Who?"])}
    whole = seen(folder, steps=4, out=tmp_path / "whole", **options)
    first = on_ranks(2, seen, folder, steps=2, save_every=2, layout="tp", out=tmp_path / "parts", **options)[0]
    with pytest.raises(sw.ShardwrightError, match="had --reward evenness, brevity, and checkpoints run no code"):
        sw.train(folder, online.rows(), resume=True, out=tmp_path / "parts")
    rest = on_ranks(3, seen, folder, steps=4, resume=True, layout="ddp", out=tmp_path / "parts", **options)[0]
    assert tokens_of(first)[:-1] + tokens_of(rest) == tokens_of(whole)
    assert first.report.rewards + rest.report.rewards == whole.report.rewards
    assert_close(first.report.losses + rest.report.losses, whole.report.losses, "losses")
    assert rest.report.eval_figures[4] == whole.report.eval_figures[4]
    assert lines(tmp_path / "parts" / "rollouts.jsonl") == lines(tmp_path / "whole" / "rollouts.jsonl")
    assert len(lines(tmp_path / "whole" / "rollouts.jsonl")) == 4 * 2 * 4
    figures = (tmp_path / "whole" / "report.html").read_text().split("<figcaption>")[1:]
    curves = {figure.partition("<")[0]: figure.count("<g class") for figure in figures}
    assert (curves["reward"], curves["loss"]) == (2, 1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_the_update_is_one_pass_that_reads_each_prompt_once_and_no_group_of_equal_rewards(tmp_path, family):
    with patch.object(Schedule, "_forward", autospec=True, side_effect=Schedule._forward) as forward:
        (groups,) = seen(model_in(tmp_path, family)).episodes
        ((_, micro, _),) = (call.args for call in forward.call_args_list)
        answers = [sum(x.length for x in groups[row]) for row in (0, 2)]
        prompts = [len(groups[row][0].documents[0].tokens) - groups[row][0].length for row in (0, 2)]
        assert (micro.tokens != shares.PADDING).sum() == sum(answers) + sum(prompts)
        flat = seen(tmp_path, reward=lambda completions: [0.1] * len(completions))
        assert forward.call_count == 1 and flat.report.losses == [0]


@pytest.mark.parametrize(("layout", "batch_size"), [("fsdp", 3), ("fsdp", 1), ("tp", 3), ("pp", 3)])
@pytest.mark.sample(1)
def test_each_group_is_scored_once_over_all_ranks_with_trls_arguments(on_ranks, tmp_path, layout, batch_size):
    def main(folder):
        calls = []

        def reward(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra):
            assert prompts == [online.rows()[level[0]]["prompt"]] * 4 and trainer_state.max_steps == 1
            assert [[message["role"] for message in answer] for answer in completions] == [["assistant"]] * 4
            assert threading.current_thread() is threading.main_thread() and not signal.alarm(0)
            log_metric("mine", 7)
            log_extra("level", level)
            calls.append(level[0])
            return torch.tensor(list(map(len, completion_ids)))

        seen(folder, reward=reward, layout=layout, batch_size=batch_size, out=tmp_path / "out")
        return [level for theirs in control.gather("test", calls) for level in theirs]

    calls = on_ranks(2, main, model_in(tmp_path / "model"))[0]
    assert len(calls) == len(set(calls)) == batch_size
    (figures,), samples = (lines(tmp_path / "out" / name) for name in ("metrics.jsonl", "rollouts.jsonl"))
    assert figures["mine"] == 7 and figures["rewards/reward"] == figures["reward"] == figures["length"]
    assert figures["cut_off"] == np.mean([sample["cut_off"] for sample in samples]) and 4 < figures["entropy"] < 6
    assert {sample["notes"]["level"] for sample in samples} == set(map(str, calls))


def test_a_reward_runs_while_other_prompts_are_still_being_sampled(tmp_path):
    scored, real = threading.Event(), sampler.sample

    def sample(*args):
        real(*args)
        assert scored.wait(20)

    with patch.object(sampler, "sample", sample):
        seen(model_in(tmp_path), reward=lambda completions: scored.set() or [0] * 4)


def test_a_string_prompt_is_plain_text_and_other_columns_stay_out_of_it(tmp_path):
    given, data = [], [{"prompt": "2 + 2 =", "question": "Q", "answer": "4"}, {"prompt": "1 =", "context": "C"}]
    found = seen(model_in(tmp_path), data, batch_size=2, reward=lambda **kwargs: given.append(kwargs) or [0] * 4)
    first = found.episodes[0][0][0]
    assert len(first.documents[0].tokens) - first.length == len("2 + 2 =")
    own = next(call for call in given if call["prompts"] == ["2 + 2 ="] * 4)
    assert (own["answer"], own["context"]) == (["4"] * 4, [None] * 4) and type(own["completions"][0]) is str


@pytest.mark.parametrize("correction", ["truncate", "mask", "none"])
def test_a_gap_to_the_sampler_is_logged_and_corrected_by_token(tmp_path, correction):
    folder, real, gaps = model_in(tmp_path / "model"), tasks.batch_of, np.array([0, -0.5, 0.7, 2], np.float32)

    def shifted(state, episodes):
        batch = real(state, episodes)
        batch.columns["sampled"] -= gaps[batch.targets % 4]
        return batch

    with patch.object(tasks, "batch_of", shifted):
        found = seen(folder, reward=evenness, sampler_correction=correction, out=tmp_path / "out")
    factors = {"truncate": np.exp(gaps).clip(max=3), "mask": np.exp(gaps) * (gaps < 1), "none": np.ones(4)}[correction]
    model, (groups,) = oracle.load(folder), found.episodes
    total = sum(x.length for group in groups.values() for x in group)
    for group in (groups[0], groups[2]):
        rewards = torch.tensor([x.rewards["evenness"] for x in group])
        for one, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ids, answer = torch.tensor(one.documents[0].ids).long(), np.array(one.completion_ids)
            logprobs = model(ids[None]).logits[0, -one.length - 1 : -1].log_softmax(-1)[range(one.length), answer]
            (-advantage * (logprobs * torch.tensor(factors[answer % 4])).sum() / total).backward()
    for name, (_, grad) in found.updates[0][1].items():
        assert_close(grad, model.get_parameter(name).grad, name)
    assert lines(tmp_path / "out" / "metrics.jsonl")[0]["sampler_gap_max"] == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen2_moe", "pp"), ("gpt_oss", "tpsp"), ("deepseek_v3", "ep"), ("mixtral", "ring")]
)
@pytest.mark.sample(1)
def test_the_update_sends_each_token_to_the_experts_that_the_sampler_chose(on_ranks, tmp_path, family, layout):
    def main(folder):
        real = routing._Choosing.__torch_function__

        def tipped(self, func, types, args=(), kwargs=None):
            """In the sampler alone, the first expert wins its place."""
            if func in (torch.topk, torch.Tensor.topk) and threading.current_thread() is not threading.main_thread():
                found = real(
                    self, func, types, (args[0] + 99 * (torch.arange(args[0].shape[-1]) == 0), *args[1:]), kwargs
                )
                return type(found)((args[0].gather(-1, found.indices), found.indices))
            return real(self, func, types, args, kwargs)

        with patch.object(routing._Choosing, "__torch_function__", tipped):
            seen(folder, layout=layout, grad_checkpoint=True, out=tmp_path / "replayed")
            with patch.object(tasks.Grpo, "_routes", return_value=None):
                seen(folder, layout=layout, out=tmp_path / "own")

    on_ranks(2, main, model_in(tmp_path / "model", family))
    replayed, own = (lines(tmp_path / name / "metrics.jsonl")[0]["sampler_gap_max"] for name in ("replayed", "own"))
    assert replayed < 1e-4 < 1e-2 < own


def raises(**_):
    raise KeyError("answer")


def hangs(**_):
    while True:
        try:
            time.sleep(1)
        except Exception:
            continue


async def hangs_awaiting(**_):
    import asyncio

    await asyncio.sleep(99)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raises, r"raised KeyError \('answer'\) at .*, line \d+, for row 3"),
        (hangs, "took more than the --call-timeout of 0.5 seconds, for row 3"),
        (hangs_awaiting, "took more than the --call-timeout of 0.5 seconds, for row 3"),
        (lambda **_: [1.0], r"gave \[1.0\] for row 3; return 4 numbers"),
    ],
)
@pytest.mark.sample(1)
def test_a_reward_that_fails_is_named_with_its_row_and_the_run_is_saved(on_ranks, tmp_path, fault, cause):
    def main(folder):
        def reward(**given):
            return (fault if given["trainer_state"].global_step == 2 and given["level"][0] == 2 else evenness)(**given)

        with pytest.raises(JobError, match=f"the reward reward {cause}.*Step 2 is saved"):
            seen(folder, reward=reward, steps=3, call_timeout=0.5, out=tmp_path / "out")
        resumed = seen(folder, reward=evenness, steps=3, call_timeout=9, out=tmp_path / "out", resume=True)
        assert tokens_of(resumed) == tokens_of(seen(folder, reward=evenness, steps=3))[2:]

    on_ranks(2, main, model_in(tmp_path / "model"))


def test_a_reward_that_is_not_finite_is_named_and_counts_as_none(tmp_path):
    def reward(missing):
        return lambda completion_ids: [missing, *map(len, completion_ids[1:])]

    with patch.object(log, "warning") as warning:
        spoiled, *_ = (seen(model_in(tmp_path), reward=reward(x)).report for x in (math.nan, math.inf))
        clean = seen(tmp_path, reward=reward(None)).report
    assert (spoiled.losses, spoiled.rewards) == (clean.losses, clean.rewards) and math.isfinite(clean.rewards[0])
    assert sum("not finite for an answer to row 2" in call.args[0] for call in warning.call_args_list) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": None}, "needs --reward FILE.py:NAME"),
        ({"reward": "missing.py:f"}, "not a file here"),
        ({"reward": f"{online.__file__}:nothing"}, "has no function or class nothing"),
        ({"reward": online.__file__}, "as FILE.py:NAME"),
        ({"generations": 1}, "use 2 or more"),
        ({"reward_weights": "1,2"}, "one number for each --reward"),
        ({"objective": "sft"}, "--reward needs --objective grpo"),
        ({"on_policy": True}, "--on-policy needs --objective distill"),
        ({"length": 10}, "the prompt at row 3 has 31 tokens"),
        ({"sampler": "localhost:8000", "out": "out"}, "give the server's address"),
        ({"reward": raises}, "raised KeyError"),
    ],
)
def test_a_mistake_is_refused_by_name(tmp_path, options, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        sw.train(model_in(tmp_path), online.rows(), **GRPO | {"reward": evenness} | options)


@pytest.mark.thorough
def test_the_command_raises_the_reward_of_the_saved_model(tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def low(completion_ids, **_):\n    return [x[0] < 64 for x in completion_ids]"
    )
    data = preferences.written(tmp_path / "rows.jsonl", online.rows())
    flags = "--objective grpo --steps 30 --batch-size 3 --max-new-tokens 2 --learning-rate 0.003 --ranks 2".split()
    flags += "--generations 64 --schedule constant".split()  # with fewer samples, the result depends on the seed
    flags += ["--data", data, "--reward", f"{tmp_path}/rewards.py:low", "--out", tmp_path / "out"]
    report = cli.report("train", model_in(tmp_path / "model"), *flags)
    assert len(report["rewards"]) == len(report["losses"]) == 30 and report["rewards"][0] < 0.5
    ids = online.templates.tokenizer_for(online.TEMPLATE, online.MARKERS).apply_chat_template(
        online.rows()[0]["prompt"], add_generation_prompt=True, return_tensors="pt"
    )
    assert oracle.load(tmp_path / "out")(**ids).logits[0, -1].softmax(0)[:64].sum() > 0.9
