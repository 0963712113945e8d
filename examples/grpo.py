"""GRPO on two ranks, which rewards a short first sentence: grpo.py [MODEL] [STEPS]

Each rank samples eight answers to a question of its own. They share its tokens in the step.
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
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
    for step in range(steps):
        chat = [{"role": "user", "content": f"What is a {THINGS[(step * ranks + rank) % len(THINGS)]}?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        (group,) = sw.generate(model, [prompt], n=GROUP, max_new_tokens=LONGEST, temperature=1, seed=step, local=True)
        answers, ends = [one.token_ids for one in group], tokenizer.convert_tokens_to_ids([".", tokenizer.eos_token])
        lengths = [next((i for i, token in enumerate(ids) if token in ends), LONGEST) for ids in answers]
        rewards = 1 - torch.tensor(lengths, device=model.device) / LONGEST
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        ids = pad_sequence([torch.tensor(prompt + ids) for ids in answers], batch_first=True, padding_value=-100)
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        batch = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": labels}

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
