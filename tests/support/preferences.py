"""Preferences in every shape that TRL takes, and a tiny model with SmolLM2's tokenizer."""

import json

from tests.support import tiny

ANSWERS = [
    ("What is the largest animal that has ever lived on this planet?", "The blue whale.", "A mouse, I believe."),
    ("Name a colour.", "Green is one.", "Seven"),
    ("Who wrote Moby-Dick, and in which year did it first come out?", "Melville, in 1851.", "Melville, in 1999."),
    ("Is it raining?", "I cannot see outside.", "No!"),
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


EARLIER = [user("Hello."), assistant("Hi.")]
SHAPES = {
    "text": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "implied text": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"},
    "chat": lambda q, a, b: {"prompt": [*EARLIER, user(q)], "chosen": [assistant(a)], "rejected": [assistant(b)]},
    "implied chat": lambda q, a, b: {
        "chosen": [*EARLIER, user(q), assistant(a)],
        "rejected": [*EARLIER, user(q), assistant(b)],
    },
}


def rows(shape="chat"):
    return [SHAPES[shape](*answers) for answers in ANSWERS]


def written(path, found):
    path.write_text("\n".join(map(json.dumps, found)))
    return path


def model(folder, seed=0, **sizes):
    tiny.model(seed=seed, vocab_size=49152, num_hidden_layers=2, **sizes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
