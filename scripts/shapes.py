"""Runs the real run of docs/images.md on SmolVLM, and scores what it saved with plain transformers.

python -m scripts.shapes FOLDER
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL, TRAINED, HELD_OUT = "HuggingFaceTB/SmolVLM-256M-Instruct", 48, 32
CORNERS = "top left", "top right", "bottom left", "bottom right"
QUESTION = "Which corner has the triangle? Answer with top left, top right, bottom left or bottom right."


def model_in(folder, **settings):
    """SmolVLM, whose processor has these settings. By default it makes 13 tiles or more of any picture."""
    source = Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*")
    )
    folder.mkdir(parents=True)
    for file in source.glob("*.*"):
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | settings))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def drawn(file, draw, size=(256, 256)):
    """Draws a shape in each corner, of which one is a triangle, and returns that corner."""
    image, wanted = Image.new("RGB", size, "white"), draw.randrange(4)
    for index in range(4):
        x, y = (
            (half + draw.uniform(0.4, 0.6)) * side / 2 for half, side in zip((index % 2, index // 2), size, strict=True)
        )
        sides = 3 if index == wanted else draw.choice([4, 40])
        colour = draw.choice(["red", "green", "blue", "orange", "purple"])
        ImageDraw.Draw(image).regular_polygon((x, y, min(size) * draw.uniform(0.12, 0.18)), sides, fill=colour)
    image.save(file)
    return CORNERS[wanted]


@torch.no_grad()
def accuracy(model, folder, rows):
    """Whether the greedy answer names both the right row and the right side, and no other."""
    processor, right = AutoProcessor.from_pretrained(model), 0
    plain = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for row in rows:
        parts = [{"type": "image", "path": str(folder / row["image"])}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        given = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        ids = plain.generate(**given, max_new_tokens=16, do_sample=False)[0, given["input_ids"].shape[1] :]
        text = processor.decode(ids, skip_special_tokens=True)
        right += [x for x in ("top", "bottom", "left", "right") if x in text.lower()] == row["answer"].split()
    print(f"{model} has an accuracy of {right / len(rows):.2f}. Its last answer: {text!r}", flush=True)


def main(folder):
    model, draw = model_in(folder / "model", do_image_splitting=False), random.Random(0)
    names = (f"{index}.png" for index in range(TRAINED + HELD_OUT))
    rows = [{"image": name, "question": QUESTION, "answer": drawn(folder / name, draw)} for name in names]
    (data := folder / "shapes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[HELD_OUT:]))
    flags = f"--data {data} --length 256 --epochs 3 --learning-rate 5e-5 --ranks 2 --out {folder}/tuned"
    print("$ shardwright train", model, flags, flush=True)
    subprocess.run([sys.executable, "-m", "shardwright", "train", model, *flags.split()], check=True)
    for one in (model, folder / "tuned"):
        accuracy(one, folder, rows[:HELD_OUT])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
