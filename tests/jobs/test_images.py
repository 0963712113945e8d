"""Every command on rows with images, judged by plain transformers with the model's own processor."""

import json
import math
import shutil

import peft
import pytest
import torch

import shardwright as sw
from shardwright.config.inference import EvalOptions, GenerateOptions
from shardwright.config.train import TrainOptions
from shardwright.errors import JobError
from shardwright.jobs.evaluate import evaluate
from shardwright.jobs.generate.run import generate
from shardwright.jobs.train.run import train
from tests.data.test_images import read, written
from tests.support import cli, online, oracle, processors
from tests.support.equal import assert_close
from tests.support.options import export
from tests.support.processors import answering, asking, picture

ANSWERS = "A whale.", "Two ships.", "The sea.", "Fog."
SHOWN = [0], [1, 2], [], [3]
SMALL = {"dtype": "float32", "batch_size": 4, "learning_rate": 1e-3, "warmup": 0, "length": 400}


@pytest.fixture
def chats(tmp_path):
    for index in range(4):
        picture(index, 24 + 8 * index).save(tmp_path / f"{index}.png")
    paths = ([tmp_path / f"{index}.png" for index in shown] for shown in SHOWN)
    found = [[asking(*own, "What is it?"), answering(answer)] for own, answer in zip(paths, ANSWERS, strict=True)]
    return json.loads(json.dumps(found, default=str))


@pytest.fixture
def data(tmp_path, chats):
    return written(tmp_path, *({"messages": chat} for chat in chats))


def mean_loss(model, folder, chats, data):
    labels = ([x if x >= 0 else -100 for x in document.tolist()] for document in read(folder, data))
    found = [processors.logprobs(model, folder, *pair) for pair in zip(chats, labels, strict=True)]
    return -sum(x.sum() for x in found) / sum((x != 0).sum() for x in found)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("Qwen3VL", "ring", {}),
        ("Gemma4", "ulysses", {}),
        ("Gemma3", "pp", {"train_towers": True}),
        ("Idefics3", "fsdp", {"train_towers": True, "lora": 2, "grad_checkpoint": True}),
        ("LlavaNext", "tpsp", {"qlora": True, "merge": True}),
    ],
)
@pytest.mark.sample(1)
def test_a_fine_tune_saves_what_it_reports_and_resumes(
    on_ranks, with_processor, chats, data, tmp_path, kind, layout, options
):
    folder, out = with_processor(kind), tmp_path / "out"
    given = SMALL | options | {"eval_data": data, "steps": 2, "save_every": 1}
    report = on_ranks(2, sw.train, folder, data, layout=layout, out=out, **given)[0]
    if "qlora" not in options:
        assert_close(report.eval_figures[0]["loss"], mean_loss(oracle.load(folder), folder, chats, data), "before")
    export(out / "checkpoint-2", tmp_path / "exported", merge="lora" in options or "merge" in options)
    saved = (
        peft.PeftModel.from_pretrained(oracle.load(folder), out, is_trainable=True)
        if "lora" in options
        else oracle.load_whole(out)
    )
    for model in (saved, oracle.load_whole(tmp_path / "exported")):
        assert_close(report.eval_figures[2]["loss"], mean_loss(model, out, chats, data), f"after, {type(model)}")
    before, after = (dict(x.named_parameters()) for x in (oracle.load(folder), model))
    changed = [not torch.equal(x, after[name]) for name, x in before.items() if "visu" in name or "vision" in name]
    assert any(changed) == ("train_towers" in options)
    scored = evaluate(EvalOptions.of({"model": out, "data": data, "dtype": "float32"}))
    assert_close(math.log(scored.perplexity), report.eval_figures[2]["loss"], "eval")
    resumed = sw.train(folder, data, out=tmp_path / "again", resume_from=out / "checkpoint-1", layout="fsdp")
    assert resumed.losses == pytest.approx(report.losses[1:], rel=1e-4)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_tell_rows_apart_that_differ_only_in_their_image(with_processor, chats, tmp_path, objective):
    folder = with_processor()
    for seed, name in enumerate("ab"):
        picture(seed).save(tmp_path / f"{name}.png")
    prompts = [[asking(tmp_path / f"{name}.png", "What is it?")] for name in "ab"]
    prompts, sides = json.loads(json.dumps(prompts, default=str)), [[answering("A whale.")], [answering("Fog.")]]
    data = written(tmp_path, *({"prompt": x, "chosen": sides[0], "rejected": sides[1]} for x in prompts))
    report = sw.train(folder, data, objective=objective, out=tmp_path / "out", eval_data=data, steps=3, **SMALL)
    documents, gains = iter(read(folder, data, objective="dpo")), []
    for chat in (prompt + side for prompt in prompts for side in sides):
        labels = [x if x >= 0 else -100 for x in next(documents).tolist()]
        after, before = (
            processors.logprobs(oracle.load(x), folder, chat, labels).sum() for x in (tmp_path / "out", folder)
        )
        gains.append(0.1 * (after - before))
    assert abs(report.eval_figures[0]["margin"]) < 1e-5
    assert_close(report.eval_figures[3]["margin"], (sum(gains[::2]) - sum(gains[1::2])) / 2, "margin", tolerance=1e-3)


@pytest.mark.parametrize("kind", ["Qwen3_5", "Gemma3"])
@pytest.mark.sample(1)
def test_grpo_trains_on_the_images_that_it_sampled_with_under_any_layout(on_ranks, with_processor, chats, kind):
    rows = [{"prompt": chat[:1], "level": 0} for chat in chats]
    found = on_ranks(
        2, online.seen, with_processor(kind), rows, layout="ring", batch_size=4, steps=2, reward=online.evenness
    )[0]
    alone = online.seen(with_processor(kind), rows, batch_size=4, steps=2, reward=online.evenness)
    assert online.tokens_of(found) == online.tokens_of(alone)
    model, total = (
        oracle.load(with_processor(kind)),
        sum(x.length for group in found.episodes[0].values() for x in group),
    )
    for index, group in found.episodes[0].items():
        rewards = torch.tensor([x.rewards["evenness"] for x in group])
        for episode, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            given, answer = (
                processors.inputs(with_processor(kind), chats[index][:1], True),
                torch.tensor([episode.completion_ids]),
            )
            if model.config.image_token_id in answer:
                pytest.fail("this seed samples a placeholder, which plain transformers cannot score")
            for name in (name for name in given if name.endswith(("ids", "attention_mask"))):
                more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
                given[name] = torch.cat([given[name], more], 1)
            table = model(**given).logits[0, -answer.shape[1] - 1 : -1].log_softmax(-1)
            (-advantage * table.gather(1, answer.T).sum() / total).backward()
    for name, (_, grad) in found.updates[0][1].items():
        assert_close(grad, model.get_parameter(name).grad, name, floor=1e-6)


def greedy(folder, messages):
    given = processors.inputs(folder, messages, True)
    ids = oracle.load(folder).generate(**given, max_new_tokens=6, do_sample=False)[0, given["input_ids"].shape[1] :]
    return processors.processor(folder).tokenizer.decode(ids)


@pytest.mark.thorough
def test_generate_answers_an_image_and_a_file_of_them(with_processor, chats, data, tmp_path):
    folder, options = with_processor("LlavaNext"), ("--max-new-tokens", 6, "--dtype", "float32")
    images = (word for index in SHOWN[1] for word in ("--image", f"{index}.png"))
    report = cli.report("generate", folder, "--prompt", "What is it?", *images, *options, cwd=tmp_path)
    assert report["texts"] == [greedy(folder, chats[1][:1])]
    given = {
        "model": folder,
        "prompts": str(data),
        "max_new_tokens": 6,
        "dtype": "float32",
        "out": tmp_path / "o.jsonl",
    }
    assert generate(GenerateOptions.of(given)).texts == [greedy(folder, chat[:1]) for chat in chats]


@pytest.mark.parametrize("kind", ["Qwen3VL", "Gemma3"])
def test_quantize_calibrates_on_the_images_and_reports_the_kl_with_them(
    on_ranks, with_processor, chats, data, tmp_path, kind
):
    folder, out = with_processor(kind), tmp_path / "small"
    options = {"samples": 1, "held_out": 3, "shuffle": False, "dtype": "float32", "group_size": "channel"}
    report = on_ranks(2, sw.quantize, folder, str(data), out=out, **options)[0]
    models, each = (oracle.load(folder), oracle.load_whole(out)), []
    for given in (processors.inputs(folder, chat) for chat in chats[1:]):
        p, q = (model(**given).logits[0, :-1].detach().log_softmax(-1) for model in models)
        each.append((p.exp() * (p - q)).sum(-1))
    assert_close(report.kl, torch.cat(each).mean(), "KL", tolerance=1e-3)
    assert evaluate(EvalOptions.of({"model": out, "data": data, "against": str(folder)})).kl > 0


@pytest.mark.thorough
def test_check_compares_the_towers_gradients_and_finds_a_fault_in_them(on_ranks, with_processor, data):
    def doubled(model):
        model.model.multi_modal_projector.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))

    def main(folder):
        sound = sw.check(folder, "ring", train_towers=True, bench_iters=1)
        return sound, sw.check(folder, "fsdp", data=str(data), mode="correctness", transform=doubled)

    sound, faulty = on_ranks(2, main, with_processor("Gemma3"))[0]
    assert sound.passed and any("vision_tower" in x.what for result in sound.results for x in result.comparisons)
    assert not faulty.passed and "vision_tower" in str(faulty.results[0].departure)


def test_a_plan_counts_frozen_towers_and_trained_ones(with_processor):
    options = {"ranks": 2, "hardware": "h100", "length": 64, "layout": "fsdp=2", "dtype": "float32"}
    text, frozen, trained = (
        sw.plan(with_processor(), **options | more) for more in ({}, {"images": True}, {"train_towers": True})
    )
    towers = sum(p.numel() for p in oracle.load(with_processor()).model.visual.parameters())
    peaks = [report.candidates[0].peak_memory_bytes for report in (text, frozen, trained)]
    assert peaks[1] - peaks[0] >= 4 * towers and peaks[2] - peaks[1] >= 8 * towers
    assert trained.trained_parameters == text.trained_parameters + towers
    assert "--train-towers" in trained.candidates[0].command


def test_train_towers_needs_images(with_processor):
    with pytest.raises(sw.ShardwrightError, match="needs rows with images"):
        sw.train(with_processor(), "random", train_towers=True, length=8)


def test_kept_features_follow_the_switch_of_an_adapter_in_the_towers(with_processor, chats, data, tmp_path):
    folder = with_processor()
    sw.train(folder, data, lora=2, train_towers=True, out=tmp_path / "out", steps=2, **SMALL | {"learning_rate": 0.05})
    model, batch = sw.load(tmp_path / "out", dtype="float32", trainable=False), processors.inputs(folder, chats[0])
    sw.logits(model, batch)
    with model.disable_adapter():
        assert_close(sw.logits(model, batch), oracle.load(folder)(**batch).logits, "the base's logits")


def test_a_teacher_that_prepares_images_otherwise_is_refused(with_processor, data, tmp_path):
    file = shutil.copytree(with_processor(), tmp_path / "teacher") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0, 0, 0]}))
    with pytest.raises(sw.ShardwrightError, match="prepares images otherwise"):
        sw.train(with_processor(), data, objective="distill", teacher=str(file.parent), **SMALL)


def test_a_picture_that_goes_missing_ends_the_run_with_a_checkpoint(with_processor, chats, tmp_path):
    def remove(step, *_):
        if step == 1:
            for file in tmp_path.glob("*.png"):
                file.unlink()

    data = written(tmp_path, *({"messages": chats[index]} for index in (0, 1, 3)))
    given = SMALL | {"model": with_processor(), "data": data, "out": tmp_path / "out", "batch_size": 1, "length": 100}
    with pytest.raises(JobError, match=r"is not a file.*Step 1 is saved"):
        train(TrainOptions.of(given | {"train_towers": True, "steps": 3}), remove)


def test_a_reward_gets_a_path_that_it_can_open_or_the_picture(with_processor, chats, tmp_path):
    def reward(completions, image):
        seen.append(image[0])
        return list(range(len(completions)))

    seen, options = [], {"objective": "grpo", "reward": reward, "generations": 2, "max_new_tokens": 2, "steps": 1}
    for data in (written(tmp_path, {"prompt": "What?", "image": "0.png"}), [{"prompt": "What?", "image": picture(0)}]):
        sw.train(with_processor(), data, **options)
    assert seen[0] == str(tmp_path / "0.png") and seen[1].tobytes() == picture(0).tobytes()
