"""Fine-tunes, aligns, quantizes and serves one model, and scores what each stage saved with other programs.

python -m scripts.whole_job CHATS.jsonl FOLDER [VLLM]

VLLM is a virtual environment that has vLLM. A command whose report is in FOLDER already is not run again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1
PAIRS, HELD_OUT_PAIRS, ANSWER_TOKENS, SAMPLES, HELD_OUT_SAMPLES = 128, 48, 32, 256, 16
TOLERANCE = 0.02  # of a figure's change in its stage
SPLIT = Path(__file__).parents[1] / "examples" / "split_chats.py"


def command(name, words):
    if not (report := Path(f"{name}.json")).exists():
        print(f"shardwright {words}", flush=True)
        done = subprocess.run([sys.executable, "-m", "shardwright", *words.split(), "--json"], stdout=subprocess.PIPE)
        done.check_returncode()
        report.write_bytes(done.stdout)
    return json.loads(report.read_text())


def read(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def tokens(tokenizer, messages, prompt=False):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=True)["input_ids"]


def answers(tokenizer, messages):
    """A chat's tokens, and the places of its answers. Each ends at its stop, which a line feed follows."""
    spans = [
        range(len(tokens(tokenizer, messages[:index], True)), len(tokens(tokenizer, messages[: index + 1])) - 1)
        for index in range(1, len(messages), 2)
    ]
    return tokens(tokenizer, messages), [place for span in spans for place in span]


def make_pairs(tokenizer, chats):
    """The person's first words are chosen, and the fine-tuned model's own are rejected."""
    firsts = {chat[0]["content"]: chat[1]["content"] for chat in chats}
    short = [question for question in firsts if len(tokenizer(question).input_ids) <= 48][: PAIRS + HELD_OUT_PAIRS]
    write("prompts.jsonl", [{"instruction": question} for question in short])
    own = command("own", f"generate tuned --prompts prompts.jsonl --max-new-tokens {ANSWER_TOKENS}")["texts"]
    pairs = [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [
                {
                    "role": "assistant",
                    "content": tokenizer.decode(tokenizer(firsts[question]).input_ids[:ANSWER_TOKENS]),
                }
            ],
            "rejected": [{"role": "assistant", "content": rejected}],
        }
        for question, rejected in zip(short, own, strict=True)
    ]
    write("pairs.jsonl", pairs[:PAIRS])
    write("held_out_pairs.jsonl", pairs[PAIRS:])
    return pairs[PAIRS:]


@torch.no_grad()
def distributions(folder, documents):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for ids in documents:
        yield model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


def in_transformers(folder, documents):
    found = zip(distributions(folder, documents), documents, strict=True)
    return [table.gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist() for table, ids in found]


def main(chats, folder, place=None):
    readers = {"transformers": in_transformers}
    if place:
        from tests.servers import vllm

        def in_vllm(folder, documents):
            return vllm.logprobs(place, folder, documents, dtype="float16" if "w4" in folder else "float32")

        readers["vLLM"] = in_vllm
    chats, tokenizer = Path(chats).absolute(), AutoTokenizer.from_pretrained(MODEL)
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    subprocess.run([sys.executable, SPLIT, chats], check=True)
    tuned = command("tuned", f"train {MODEL} --data train.jsonl --eval-data held_out.jsonl --ranks 2 --out tuned")
    pairs = make_pairs(tokenizer, [row["messages"] for row in read(chats)])
    options = "--objective dpo --data pairs.jsonl --eval-data held_out_pairs.jsonl --ranks 2"
    aligned = command("aligned", f"train tuned {options} --out aligned")
    options = f"--data train.jsonl --held-out {HELD_OUT_SAMPLES} --no-shuffle --ranks 2"
    quantized = command("quantized", f"quantize aligned {options} --out aligned-w4")
    scored = command("scored", "eval aligned-w4 --data held_out.jsonl --ranks 2")

    held_out = [answers(tokenizer, row["messages"]) for row in read("held_out.jsonl")]
    sides = [tokens(tokenizer, pair["prompt"] + pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    starts = [len(tokens(tokenizer, pair["prompt"], True)) for pair in pairs for _ in range(2)]

    def loss(reader, folder):
        found = reader(folder, [ids for ids, _ in held_out])
        scores = [row[place - 1] for row, (_, places) in zip(found, held_out, strict=True) for place in places]
        return -sum(scores) / len(scores)

    def preference(reader, folder):
        sums = [sum(row[start - 1 :]) for row, start in zip(reader(folder, sides), starts, strict=True)]
        return BETA * (sum(sums[::2]) - sum(sums[1::2])) / len(pairs)

    samples = [tokens(tokenizer, row["messages"])[:2048] for row in read("train.jsonl")[SAMPLES:][:HELD_OUT_SAMPLES]]
    both = zip(distributions("aligned", samples), distributions("aligned-w4", samples), strict=True)
    divergence = float(torch.cat([(p.exp() * (p - q)).sum(1) for p, q in both]).mean())

    before, after = (tuned["eval_figures"][step]["loss"] for step in ("0", str(tuned["step"])))
    margin, last = (
        aligned["eval_figures"][str(aligned["step"])]["margin"],
        torch.tensor(scored["perplexity"]).log().item(),
    )
    # Each has what it was before its stage, what the command reported, and what each other program finds.
    figures = {
        "fine-tune, held-out loss": (before, after, {name: loss(x, "tuned") for name, x in readers.items()}),
        "DPO, held-out margin": (
            0,
            margin,
            {n: preference(x, "aligned") - preference(x, "tuned") for n, x in readers.items()},
        ),
        "W4A16, KL": (0, quantized["kl"], {"transformers": divergence}),
        "W4A16, held-out loss": (after, last, {name: loss(x, "aligned-w4") for name, x in readers.items()}),
    }
    for name, (first, reported, found) in figures.items():
        print(f"{name}: {first:.4f} to {reported:.4f}; " + ", ".join(f"{key} {x:.4f}" for key, x in found.items()))
    kept = preference(in_transformers, "aligned-w4") - preference(in_transformers, "tuned")
    print(f"W4A16, held-out margin in transformers: {kept:.4f}")
    return all(abs(x - b) <= TOLERANCE * abs(b - a) for a, b, found in figures.values() for x in found.values())


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else "a saved model does not have the figure that its command reported")
