"""One script for transformers' `Trainer` and for ours."""

import torch
import transformers

from tests.support import tiny


def rows(count, seed):
    found = [tiny.ids(1, 4 + (index * 5) % 13, seed + index)[0].tolist() for index in range(count)]
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]], "source": "unused"} for ids in found]


def padding(examples):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(one[key]) for one in examples], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded("labels", -100)}


def mean_logit(prediction):
    logits, labels = prediction
    return {"logit": float(logits[labels != -100].mean())}


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.seen.append("saved")


def script(kind, model, out, resume=None, collator=padding, metrics=mean_logit, **options):
    """What it logs, and the trainer. The last step of each epoch is short."""
    options = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
        "report_to": [],
    } | options
    arguments, events = transformers.TrainingArguments(str(out), **options), Events()
    trainer = kind(model, arguments, collator, rows(14, 0), rows(5, 50), compute_metrics=metrics, callbacks=[events])
    trainer.train(resume_from_checkpoint=resume)
    kept = "loss", "grad_norm", "learning_rate", "eval_loss", "eval_logit", "epoch"
    logged = {(key, entry["step"]): entry[key] for entry in trainer.state.log_history for key in kept if key in entry}
    return logged, events.seen, trainer
