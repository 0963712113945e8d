"""Under torchrun: epochs of rows with images in TRL's `SFTTrainer` under DDP, towers frozen. None of our code is in it."""

import json
import sys
from pathlib import Path

import datasets
import onednn  # noqa: F401
import torch
import torch.distributed as dist
import trl
from peak import of_largest_rank
from transformers import AutoModelForImageTextToText, AutoProcessor

folder, file, out, given = sys.argv[1:]
options = json.loads(given) | {"gradient_checkpointing": False, "ddp_find_unused_parameters": False, "max_length": None}
options |= {"use_cpu": not torch.accelerator.is_available(), "optim": "adamw_torch_fused"}
options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
model.requires_grad_(False)
for part in (model.get_decoder(), model.get_output_embeddings()):
    part.requires_grad_(True)
rows = datasets.Dataset.from_list([json.loads(line) for line in Path(file).read_text().splitlines()])
rows = rows.cast_column("images", datasets.List(datasets.Image()))
config = trl.SFTConfig(out, **options)
trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=AutoProcessor.from_pretrained(folder))
trainer.train()
trainer.save_model()
peak = of_largest_rank(config.device)
if dist.get_rank() == 0:
    print(json.dumps({"peak_memory_bytes": peak, "step": trainer.state.global_step}), flush=True)
dist.destroy_process_group()
