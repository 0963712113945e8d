"""Under torchrun: an epoch of chats with TRL's `SFTTrainer` under DDP, to a saved model. None of our code is in it."""

import argparse
import json
from pathlib import Path

import datasets
import onednn  # noqa: F401
import peft
import torch
import torch.distributed as dist
import trl
from peak import of_largest_rank

parser = argparse.ArgumentParser()
for name in ("model", "data", "out"):
    parser.add_argument(name)
parser.add_argument("--length", type=int)
parser.add_argument("--lora", type=int, default=0)
asked = parser.parse_args()
config = trl.SFTConfig(
    asked.out,
    num_train_epochs=1,
    max_length=asked.length,
    packing=True,
    assistant_only_loss=True,
    per_device_train_batch_size=1,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
    use_cpu=not torch.accelerator.is_available(),
    bf16=False,
    ddp_find_unused_parameters=False,
    optim="adamw_torch_fused",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
adapter = peft.LoraConfig(r=asked.lora, lora_alpha=2 * asked.lora, target_modules="all-linear") if asked.lora else None
rows = datasets.Dataset.from_list([json.loads(line) for line in Path(asked.data).read_text().split("\n")])
trainer = trl.SFTTrainer(asked.model, config, train_dataset=rows, peft_config=adapter)
trainer.train()
trainer.save_model()
peak = of_largest_rank(config.device)
if dist.get_rank() == 0:
    labels = [label for row in trainer.train_dataset["labels"] for label in row]
    counts = {"tokens": len(labels), "labelled_tokens": len(labels) - labels.count(-100)}
    print(json.dumps(counts | {"peak_memory_bytes": peak, "step": trainer.state.global_step}), flush=True)
dist.destroy_process_group()
