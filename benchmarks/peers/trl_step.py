"""Under torchrun: TRL's DPO, reward, GRPO or distillation trainer under DDP, on given tokens.

None of our code is in it. Nothing is generated: GRPO and distillation get the rows as their samples.
"""

import json
import sys
import time
from pathlib import Path

import datasets
import onednn  # noqa: F401
import torch
import torch.distributed as dist
import trl
from peak import of_largest_rank
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

AT_ONCE = 2  # rows. All eight of a group would take some 12 GB a rank
work, folder, teacher, file, rows, steps, out = sys.argv[1:]
rows, steps, data, ends = int(rows), int(steps), list(map(json.loads, Path(file).read_text().splitlines())), []
tokenizer = AutoTokenizer.from_pretrained(folder)


class Clock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        dist.barrier()
        ends.append(time.time())


class Sampled:
    calls = 0

    def _prepare_inputs(self, _):
        offset, device, self.calls = self.calls * AT_ONCE % rows, self.args.device, self.calls + 1
        start = (self.state.global_step * dist.get_world_size() + dist.get_rank()) * rows + offset
        found = {"advantages": torch.linspace(-1, 1, rows, device=device)[offset : offset + AT_ONCE]}
        for part in ("prompt", "completion"):
            found[f"{part}_ids"] = torch.tensor(
                [row[f"{part}_ids"] for row in data[start : start + AT_ONCE]], device=device
            )
            found[f"{part}_mask"] = torch.ones_like(found[f"{part}_ids"])
        return found | {"num_items_in_batch": found["completion_mask"].sum() * (dist.get_world_size() * rows / AT_ONCE)}


class Tokenized:
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


options = {"per_device_train_batch_size": AT_ONCE, "gradient_accumulation_steps": rows // AT_ONCE}
options |= {"max_steps": steps, "gradient_checkpointing": False}
options |= {"use_cpu": not torch.accelerator.is_available(), "bf16": False, "ddp_find_unused_parameters": False}
options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "adamw_torch_fused"}
given = {"processing_class": tokenizer, "callbacks": [Clock()]}
given["train_dataset"] = datasets.Dataset.from_list([{"prompt": "unused"}] * len(data))
if work == "dpo":
    given["train_dataset"] = datasets.Dataset.from_json(file, cache_dir=out)  # its ranks share the reference there
    config = trl.DPOConfig(out, precompute_ref_log_probs=True, **options)
    trainer = type("DPO", (Tokenized, trl.DPOTrainer), {})(load(folder), args=config, **given)
elif work == "reward":
    pairs = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in data]
    given["train_dataset"] = datasets.Dataset.from_list(pairs)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, num_labels=1)
    trainer = type("Reward", (Tokenized, trl.RewardTrainer), {})(model, trl.RewardConfig(out, **options), **given)
elif work == "group":
    config = trl.GRPOConfig(out, num_generations=rows, beta=0.0, **options)
    trainer = type("GRPO", (Sampled, trl.GRPOTrainer), {})(load(folder), lambda **_: None, config, **given)
else:
    config = trl.DistillationConfig(out, beta=0.0, temperature=1.0, **options)
    kind = type("Distillation", (Sampled, trl.DistillationTrainer), {})
    trainer = kind(load(folder), teacher_model=load(teacher), args=config, **given)
trainer.train()
peak = of_largest_rank(trainer.args.device)
if dist.get_rank() == 0:
    print(json.dumps({"seconds": (ends[-1] - ends[0]) / (steps - 1), "peak_memory_bytes": peak}), flush=True)
dist.destroy_process_group()
