"""Under torchrun: a whole run of TRL's GRPOTrainer under DDP, with one prompt a rank. None of our code is in it."""

import json
import sys

import datasets
import onednn
import torch
import torch.distributed as dist
import trl
from peak import of_largest_rank
from timed_reward import parity
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, file, out, given = sys.argv[1:]
onednn.SMALLEST = 1 << 16  # as ours, when it decodes
options = json.loads(given) | {"gradient_checkpointing": False, "ddp_find_unused_parameters": False, "bf16": False}
options |= {"use_cpu": not torch.accelerator.is_available(), "optim": "adamw_torch_fused"}
options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
trainer = trl.GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    parity,
    trl.GRPOConfig(out, **options),
    datasets.Dataset.from_json(file, cache_dir=out),
    processing_class=AutoTokenizer.from_pretrained(folder),
)
trainer.train()
peak = of_largest_rank(trainer.args.device)
if dist.get_rank() == 0:
    print(json.dumps({"peak_memory_bytes": peak}), flush=True)
dist.destroy_process_group()
