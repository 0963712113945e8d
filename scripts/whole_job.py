"""Fine-tunes, aligns, quantizes and serves one model, and scores what each stage saved with other programs.

python -m scripts.whole_job CHATS.jsonl FOLDER [VLLM]

VLLM is a virtual environment that has vLLM. A command whose report is in FOLDER already is not run again.
"""

import json
import math
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1
PAIRS, HELD_OUT_PAIRS, ANSWER_TOKENS, SAMPLES, HELD_OUT_SAMPLES = 128, 48, 32, 256, 16
TOLERANCE = 0.02  # of a figure's change in its stage
NOISE = 4  # a figure from bfloat16 may also be off by so many times as much as transformers' own is in that type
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
def distributions(folder, documents, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for ids in documents:
        yield model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)


def in_transformers(folder, documents, dtype=torch.float32):
    found = zip(distributions(folder, documents, dtype), documents, strict=True)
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
    # Most of DPO's updates are too small to show in bfloat16. A run in float32 sees them, and its save must keep them.
    precise = command("precise", f"train tuned {options} --dtype float32 --out precise")
    command("rounded", "export precise --dtype bfloat16 --out rounded")
    options = f"--data train.jsonl --held-out {HELD_OUT_SAMPLES} --no-shuffle --ranks 2"
    quantized = command("quantized", f"quantize aligned {options} --out aligned-w4")
    scored = command("scored", "eval aligned-w4 --data held_out.jsonl --ranks 2")

    held_out = [answers(tokenizer, row["messages"]) for row in read("held_out.jsonl")]
    sides = [tokens(tokenizer, pair["prompt"] + pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    starts = [len(tokens(tokenizer, pair["prompt"], True)) for pair in pairs for _ in range(2)]

    @cache
    def loss(reader, folder):
        found = reader(folder, [ids for ids, _ in held_out])
        scores = [row[place - 1] for row, (_, places) in zip(found, held_out, strict=True) for place in places]
        return -sum(scores) / len(scores)

    @cache
    def preference(reader, folder):
        sums = [sum(row[start - 1 :]) for row, start in zip(reader(folder, sides), starts, strict=True)]
        return BETA * (sum(sums[::2]) - sum(sums[1::2])) / len(pairs)

    samples = [tokens(tokenizer, row["messages"])[:2048] for row in read("train.jsonl")[SAMPLES:][:HELD_OUT_SAMPLES]]
    both = zip(distributions("aligned", samples), distributions("aligned-w4", samples), strict=True)
    divergence = float(torch.cat([(p.exp() * (p - q)).sum(1) for p, q in both]).mean())

    def margin(reader, folder):
        return preference(reader, folder) - preference(reader, "tuned")

    def holds(name, first, reported, score, folder, dtype="float32", readers=readers):
        """Prints what a figure was before its stage, what the command reported, and what each other program finds."""
        found = {key: score(reader, folder) for key, reader in readers.items()}
        noise = abs(score(in_bfloat16, folder) - found["transformers"]) if dtype == "bfloat16" else 0
        allowed = TOLERANCE * abs(reported - first) + NOISE * noise
        others = ", ".join(f"{key} {x:.4f}" for key, x in found.items())
        print(f"{name}: {first:.4f} to {reported:.4f}; {others}; they may differ by {allowed:.4f}", flush=True)
        return all(abs(x - reported) <= allowed for x in found.values())

    def last(report, name):
        return report["eval_figures"][str(report["step"])][name]

    in_bfloat16, start = partial(in_transformers, dtype=torch.bfloat16), tuned["eval_figures"]["0"]["loss"]
    return all(
        [
            holds("fine-tune, held-out loss", start, last(tuned, "loss"), loss, "tuned", tuned["dtype"]),
            holds("DPO, held-out margin", 0, last(aligned, "margin"), margin, "aligned", aligned["dtype"]),
            holds("DPO in float32, held-out margin", 0, last(precise, "margin"), margin, "rounded"),
            holds("W4A16, KL", 0, quantized["kl"], lambda *_: divergence, "", readers={"transformers": None}),
            holds("W4A16, held-out loss", last(tuned, "loss"), math.log(scored["perplexity"]), loss, "aligned-w4"),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else "a saved model does not have the figure that its command reported")
