"""Teaches SmolLM2 to tell the language of a question: python -m scripts.languages oasst1_val.jsonl FOLDER

The file has OpenAssistant's chats, as rows with `messages` and `lang`. The saved model is scored by transformers alone.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch
from transformers import pipeline

MODEL, LANGUAGES, TRAINED, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 320, 80


def main(chats, folder):
    asked = {
        row["messages"][0]["content"][:160]: row["lang"] for row in map(json.loads, chats.read_text().splitlines())
    }
    common = dict(Counter(asked.values()).most_common(LANGUAGES))
    rows = [{"text": text, "lang": lang} for text, lang in asked.items() if lang in common]
    random.Random(0).shuffle(rows)
    held_out, trained = rows[:HELD_OUT], rows[HELD_OUT : HELD_OUT + TRAINED]
    folder.mkdir(parents=True, exist_ok=True)
    for name, some in (("held_out", held_out), ("trained", trained)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    flags = f"--data {folder}/trained.jsonl --eval-data {folder}/held_out.jsonl --ranks 2 --out {folder}/model"
    command = "train", MODEL, "--objective", "classify", "--label-column", "lang", *flags.split()
    print("$ shardwright", *command, flush=True)
    subprocess.run([sys.executable, "-m", "shardwright", *command], check=True)
    said = pipeline("text-classification", folder / "model", dtype=torch.float32)([row["text"] for row in held_out])
    right = sum(one["label"] == row["lang"] for one, row in zip(said, held_out, strict=True))
    usual = Counter(row["lang"] for row in held_out).most_common(1)[0]
    print(f"Of {len(held_out)} questions, the pipeline gets {right} right, and {usual[1]} are in {usual[0]}.")
    print(f"It trained on {len(trained)}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
