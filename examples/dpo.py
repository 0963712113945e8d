"""DPO in a loop of your own, with the sequence split over two ranks: dpo.py [MODEL]"""

import sys

import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

import shardwright as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("Which is the largest whale?", "The blue whale.", "Whales are large, and there are many kinds."),
    ("How many legs has a spider?", "Eight.", "That is an interesting question about spiders."),
]


def main():
    tokenizer, rows = AutoTokenizer.from_pretrained(name), []
    for question, *answers in PAIRS:
        chat = [{"role": "user", "content": question}]
        asked = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)
        for answer in answers:
            ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": answer}]).input_ids
            rows.append({"input_ids": ids, "labels": [-100] * asked + ids[asked:]})
    batch, model = DataCollatorForSeq2Seq(tokenizer)(rows), sw.load(name, "ring=2")
    with torch.no_grad():
        reference = sw.token_logprobs(model, batch).sum(1)

    def loss_fn(logprobs):
        rewards = 0.1 * (logprobs.sum(1) - reference)
        return -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()

    optimizer, losses = sw.make_optimizer(model, lr=1e-5), []
    for _ in range(4):
        losses.append(float(sw.forward_backward(model, batch, loss_fn=loss_fn)))  # each prompt is computed once
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    print(sw.launch(main, ranks=2))
