"""Runs on the model's own samples, and TRL's trainers on the same samples and weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

import shardwright as sw
from shardwright.jobs.answering.rollouts import Roller
from shardwright.jobs.train import run as running
from shardwright.runtime.comm import control
from tests.support import equal, published, templates, tiny

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
MARKERS = "<|user|><|assistant|><|system|>"
QUESTIONS = ["Which whale is the largest?", "Why is the sea salty?", "Name a fish of the deep sea."]
SMALL = {"generations": 4, "max_new_tokens": 9, "batch_size": 3, "dtype": "float32", "steps": 1}
SMALL |= {"learning_rate": 0.003, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}


def model_in(folder, family="qwen3", seed=0, padding=0, **config):
    """One token in eleven ends an answer."""
    tokenizer = templates.tokenizer_for(TEMPLATE, MARKERS)
    config |= {"vocab_size": len(tokenizer) + padding}
    if family in tiny.FAMILIES:
        model = tiny.model(family, seed, **config)
    else:
        (model := published.model(family)).resize_token_embeddings(config["vocab_size"], mean_resizing=False)
        tiny.randomize(model, seed)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(3, 256, 11)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rows(questions=QUESTIONS):
    return [{"prompt": [{"role": "user", "content": text}], "level": level} for level, text in enumerate(questions)]


def evenness(completion_ids, level, **_):
    """The second question's answers all get the same."""
    return [
        0.3 if own == 1 else sum(x % 2 for x in ids) / len(ids) for ids, own in zip(completion_ids, level, strict=True)
    ]


async def brevity(completions, level, **_):
    return [None if own else -len(answer[0]["content"]) / 9 for answer, own in zip(completions, level, strict=True)]


@dataclass
class Seen:
    report: object
    episodes: list  # of each step, by question
    updates: list  # each one's loss, and the weights and gradients before it


def seen(folder, data=None, **options):
    if not options.get("on_policy"):
        options = {"objective": "grpo", "reward": [evenness, brevity]} | options
    return watched(folder, data or rows(), **SMALL | options)


def watched(folder, data, **options):
    """Runs `sw.train`, and gives every rank all that it saw."""
    episodes, updates, roll, update = [], [], Roller.roll, running._Run._update

    def rolled(self, order, *rest):
        found = roll(self, order, *rest)
        episodes.append(dict(zip(order.indices, found[0], strict=True)))
        return found

    def updating(self, loss, rate):
        trained = [(name, p) for name, p in self.state.spec.model.named_parameters() if p.requires_grad]
        mine = {
            name: tuple(
                equal.whole(x).detach().cpu().clone() for x in (p, torch.zeros_like(p) if p.grad is None else p.grad)
            )
            for name, p in trained
        }
        updates.append(
            (float(loss), {name: x for theirs in control.gather("test", mine) for name, x in theirs.items()})
        )
        return update(self, loss, rate)

    with patch.object(Roller, "roll", rolled), patch.object(running._Run, "_update", updating):
        return Seen(sw.train(folder, data, **options), episodes, updates)


def tokens_of(found):
    return [{row: [x.completion_ids for x in group] for row, group in step.items()} for step in found.episodes]


def assert_as_trl(found, folder, scratch, lora=None, teacher=None, **config):
    """TRL takes the run's samples, and before each update its weights."""
    import datasets
    import peft
    import trl
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    (answers,), losses, tokenizer = tokens_of(found), [], AutoTokenizer.from_pretrained(folder, pad_token="<s>")
    count, model = len(answers[0]), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def own(name):
        return dict(model.named_parameters())[name]

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            for name, (weight, _) in found.updates[state.global_step][1].items():
                own(name).data.copy_(weight)

        def on_pre_optimizer_step(self, args, state, control, **_):
            loss, tensors = found.updates[state.global_step]
            assert set(tensors) == {name for name, p in model.named_parameters() if p.requires_grad}
            size = sum(grad.square().sum() for _, grad in tensors.values()).sqrt()
            assert size > 1e-3
            equal.assert_close(loss, losses[-1], "loss", floor=1e-6)
            for name, (_, grad) in tensors.items():
                equal.assert_close(grad, own(name).grad, name, floor=1e-6 * size)

    class Given:
        def _generate_single_turn(self, prompt_ids, *_, **__):
            texts = (tokenizer.decode(ids) for ids in prompt_ids)
            asked = [next(row for row, question in enumerate(QUESTIONS) if question in text) for text in texts]
            completions = [answers[row][index % count] for index, row in enumerate(asked)]
            return completions if teacher else (completions, None, None)

        def compute_loss(self, *args, **kwargs):
            losses.append(super().compute_loss(*args, **kwargs))
            return losses[-1]

    config |= {"per_device_train_batch_size": len(answers) * count, "max_steps": len(found.updates), "max_grad_norm": 0}
    config |= {"max_completion_length": SMALL["max_new_tokens"], "use_cpu": True, "bf16": False, "report_to": []}
    config |= {"save_strategy": "no", "gradient_checkpointing": False, "disable_tqdm": True}
    given = {"processing_class": tokenizer, "callbacks": [Steps()], "train_dataset": datasets.Dataset.from_list(rows())}
    if lora:
        given["peft_config"] = peft.PeftConfig.from_pretrained(lora)
        given["peft_config"].inference_mode = False
    if teacher:
        theirs = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32)
        arguments = trl.DistillationConfig(str(scratch), **config)
        trainer = type("Oracle", (Given, trl.DistillationTrainer), {})(
            model, teacher_model=theirs, args=arguments, **given
        )
    else:
        arguments = trl.GRPOConfig(str(scratch), num_generations=count, **config)
        trainer = type("Oracle", (Given, trl.GRPOTrainer), {})(model, [evenness, brevity], arguments, **given)
    trainer.train()
    assert len(losses) == len(found.updates)


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().split("\n") if line]
