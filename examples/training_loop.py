"""Your own loop and optimizer, on two ranks, with a checkpoint that any layout resumes: training_loop.py [MODEL]"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import shardwright as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    ids = AutoTokenizer.from_pretrained(name)(topics["assignment"], return_tensors="pt").input_ids[:, :256]
    model = sw.load(name, layout="ring=2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    done = sw.load_state("out/state", model, optimizer)["step"] if Path("out/state").exists() else 0
    losses = []
    for _ in range(3):
        losses.append(float(sw.forward_backward(model, {"input_ids": ids})))  # the same whole batch on every rank
        sw.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    sw.save_state("out/state", model, optimizer, extra={"step": done + 3})
    sw.save(model, "out")
    return losses


if __name__ == "__main__":
    print(sw.launch(main, ranks=2))
