"""Under torchrun: QLoRA by peft and bitsandbytes under DDP, on random tokens. None of our code is in it."""

import json
import os
import sys
import time

import onednn  # noqa: F401
import peft
import torch
import torch.distributed as dist
from peak import of_largest_rank
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

folder, (length, steps, rank) = sys.argv[1], map(int, sys.argv[2:])
device = torch.device("cpu")
if torch.accelerator.is_available():
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device.index)
dist.init_process_group(dist.get_default_backend_for_device(device))
dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
base = AutoModelForCausalLM.from_pretrained(
    folder, quantization_config=nf4, dtype=dtype, device_map={"": device}, use_cache=False
)
model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")).train()
trained = [p for p in model.parameters() if p.requires_grad]
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(trained, fused=True)
generator, ends = torch.Generator().manual_seed(dist.get_rank()), []
for _ in range(steps):
    ids = torch.randint(base.config.vocab_size, (1, length), generator=generator).to(device)
    wrapped(input_ids=ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
    ends.append(time.time())
peak = of_largest_rank(device)
frozen = [p for p in model.parameters() if not p.requires_grad]
held = sum(p.nbytes + (p.quant_state.absmax.nbytes if hasattr(p, "quant_state") else 0) for p in frozen)
if dist.get_rank() == 0:
    speed = dist.get_world_size() * length * (steps - 2) / (ends[-1] - ends[1])
    print(json.dumps({"tokens_per_second": speed, "peak_memory_bytes": peak, "held": held}), flush=True)
dist.destroy_process_group()
