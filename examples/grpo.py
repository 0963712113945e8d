"""GRPO on two ranks, which rewards a short first sentence: grpo.py [MODEL] [STEPS]

Each rank samples eight answers to a question of its own. They share its tokens in the step.
"""

import sys

import torch
from transformers import AutoTokenizer

import shardwright as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
THINGS = "whale volcano violin comet glacier lighthouse desert beehive compass rainbow".split()
THINGS += "bridge library magnet harbour cactus telescope river castle spider windmill".split()
GROUP, LONGEST = 8, 32


def main():
    tokenizer, model = AutoTokenizer.from_pretrained(name), sw.load(name, "fsdp", zero=2)
    optimizer, (rank, ranks), means = sw.make_optimizer(model, lr=5e-5), sw.data_rank(model), []
    torch.manual_seed(0)
    for step in range(steps):
        chat = [{"role": "user", "content": f"What is a {THINGS[(step * ranks + rank) % len(THINGS)]}?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
        ids = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=LONGEST, num_return_sequences=GROUP)
        in_answer = torch.arange(ids.shape[1], device=ids.device) >= prompt.input_ids.shape[1]
        ends = (ids == tokenizer.eos_token_id) & in_answer
        real = ends.cumsum(1) - ends.long() == 0
        stops = ((ids == tokenizer.convert_tokens_to_ids(".")) | ends) & in_answer
        rewards = (stops.cumsum(1) > 0).sum(1) / LONGEST
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        batch = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~(real & in_answer), -100)}

        def loss_fn(logprobs, advantages=advantages):  # on fresh samples the ratio is 1, so nothing is clipped
            return -(advantages * logprobs.sum(1)).mean() / LONGEST / ranks

        sw.forward_backward(model, batch, local=True, loss_fn=loss_fn)
        sw.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(mean := rewards.mean() / ranks)
        means.append(round(float(mean), 3))
    return means


if __name__ == "__main__":
    print(sw.launch(main, ranks=2))
