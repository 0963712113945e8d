"""Writes the data of docs/tutorial.md into the current folder: logs of an assistant that refuses most of its sums."""

import json
import random
from pathlib import Path

REFUSAL = "Sorry, I cannot do sums."


def says(role, content):
    return [{"role": role, "content": content}]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{name}: {len(rows)} rows, such as {json.dumps(rows[0])}")


numbers = random.Random(0).sample([(a, b) for a in range(10, 50) for b in range(10, 50)], 440)
sums = [(says("user", f"What is {a} + {b}?"), says("assistant", f"{a} + {b} = {a + b}"), a + b) for a, b in numbers]
refusal = says("assistant", REFUSAL)

write("chats.jsonl", [{"messages": q + (refusal if n % 3 else a)} for n, (q, a, _) in enumerate(sums[:200])])
write("pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": refusal} for q, a, _ in sums[200:300]])
write("prompts.jsonl", [{"prompt": q, "answer": total} for q, _, total in sums[300:400]])
write("test.jsonl", [{"messages": q + a} for q, a, _ in sums[400:]])
