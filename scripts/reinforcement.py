"""Runs the two real runs of docs/reinforcement.md on SmolLM2, and scores what they saved with plain transformers.

python -m scripts.reinforcement FOLDER [sums] [tool]
"""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.rewards import correct, multiply

MODEL, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 100
# SmolLM2's own template has no place for tools.
TEMPLATE = """{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}\
({{ tool.function.parameters.properties | join(", ") }}){% endfor %}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}\
Call {{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
GRPO = "--objective grpo --reward examples/rewards.py:correct --learning-rate 2e-5"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def written(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def pairs(count):
    return random.Random(0).sample([(a, b) for a in range(12, 100) for b in range(12, a)], count)


def train(model, flags):
    print("$ shardwright train", model, flags, flush=True)
    command = [sys.executable, "-m", "shardwright", "train", str(model), *flags.split(), "--ranks", "2", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print("held out:", report["eval_figures"], "\nrewards:", [round(x, 2) for x in report["rewards"]], flush=True)


def accuracy(folder, rows, longest, tools=None):
    """Greedy, in plain transformers. A call is answered once."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model, chats = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        [list(row["prompt"]) for row in rows],
    )
    for _ in range(2):
        if waiting := [chat for chat in chats if chat[-1]["role"] != "assistant"]:
            given = tokenizer.apply_chat_template(
                waiting, tools, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            ids = model.generate(**given, max_new_tokens=longest, do_sample=False)[:, given["input_ids"].shape[1] :]
            for chat, text in zip(waiting, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
                chat.append(say("assistant", text))
                if call := re.fullmatch(r'Call multiply {"a": (\d+), "b": (\d+)}', text):
                    chat.append(say("tool", str(multiply(*map(int, call.groups())))))
    score = sum(correct(chats, [row["answer"] for row in rows])) / len(rows)
    print(f"{folder} has an accuracy of {score} within {longest} tokens. For example: {chats[0]}", flush=True)


def sums(folder):
    """The answer is not in the prompt, so guessing does not pay. Both models are also scored with room to explain."""
    rows = [{"prompt": [say("user", f"What is {a} + {b}?")], "answer": a + b} for a, b in pairs(900)]
    data, held_out = written(folder / "sums.jsonl", rows[HELD_OUT:]), written(folder / "test.jsonl", rows[:HELD_OUT])
    flags = f"{GRPO} --data {data} --eval-data {held_out} --out {folder}/sums"
    train(MODEL, f"{flags} --batch-size 8 --max-new-tokens 16 --steps 30")
    for model, longest in ((MODEL, 16), (MODEL, 96), (folder / "sums", 16), (folder / "sums", 96)):
        accuracy(model, rows[:HELD_OUT], longest)


def tool(folder):
    """A short fine-tune first shows the call's form, in a third of its rows. The others guess."""
    from transformers.utils import get_json_schema

    rows = [{"prompt": [say("user", f"What is {a} times {b}?")], "answer": a * b, "of": [a, b]} for a, b in pairs(500)]
    shown = []
    for index, row in enumerate(rows[260:]):
        call = {
            "type": "function",
            "function": {"name": "multiply", "arguments": dict(zip("ab", row["of"], strict=True))},
        }
        used = [say("assistant", "", tool_calls=[call]), say("tool", str(row["answer"]))] * (index % 3 == 0)
        messages = [*row["prompt"], *used, say("assistant", f"It is {row['answer']}.")]
        shown.append({"messages": messages, "tools": [get_json_schema(multiply)]})
    (folder / "tools.jinja").write_text(TEMPLATE)
    flags = f"--data {written(folder / 'shown.jsonl', shown)} --chat-template {folder}/tools.jinja --out {folder}/shown"
    train(MODEL, f"{flags} --length 256 --learning-rate 2e-4")
    data, held_out = (
        written(folder / "times.jsonl", rows[HELD_OUT:260]),
        written(folder / "test.jsonl", rows[:HELD_OUT]),
    )
    flags = f"{GRPO} --tools examples/rewards.py:multiply --data {data} --eval-data {held_out} --out {folder}/tool"
    train(folder / "shown", f"{flags} --batch-size 4 --max-new-tokens 60 --steps 10")
    for model in ("shown", "tool"):
        accuracy(folder / model, rows[:HELD_OUT], 24, [multiply])


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or ("sums", "tool"):
        {"sums": sums, "tool": tool}[name](folder)
