"""Sound files with seeded damage: our parsers give a result, or our own error."""

import gzip
import json
import random
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save

from shardwright.config import layout
from shardwright.data import sources
from shardwright.data.rows import Encoder, Reading
from shardwright.errors import ShardwrightError
from shardwright.maps.format import ShardingMap, grid_of
from shardwright.plan import measure
from shardwright.weights import files, hub
from tests.support import templates
from tests.support.options import recipe_of
from tests.support.templates import call, result, say, tool

STORED = Path(__file__).parent / "stored"
ROUNDS = 300
ODD = [
    *b'null true -1 0 1e999 NaN 1.5 [] {} [[]] [1] [null] [{}] {"a":1} "" "x" "\\ud800" "[{\\""'.split(),
    b"9" * 23,
]
SCRAPS = [
    *ODD,
    *(bytes([byte]) for byte in b'\0\xff\n\r\t ",;:=[]{}-&*!#|'),
    b"\xef\xbb\xbf",
    b"9" * 5000,
    "²".encode(),
]
CHAT = [
    say("system", "S"),
    say("user", [{"type": "text", "text": "Q"}]),
    say("assistant", "<think>R</think>A", weight=1, tool_calls=[call("f", a=1)]),
    result("f", "T"),
]
ROWS = [
    {
        "messages": CHAT,
        "tools": [tool("f")],
        "label": True,
        "chat_template_kwargs": {"enable_thinking": True},
        "documents": [],
    },
    {
        "conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": '{"name": "f"}'}],
        "system": "S",
    },
    {"prompt": CHAT[1:2], "chosen": [say("assistant", "A")], "rejected": "B"},
    {"instruction": "Q", "input": "I", "output": "A", "history": [["P", "B"]]},
    {"input_ids": [4, 5], "labels": [-100, 5], "completion_mask": [0, 1], "seq_lengths": [2], "position_ids": [0, 1]},
    {"prompt": "Q", "completion": "A"},
]
RECIPE = """
stage:
  quant_modifiers:
    GPTQModifier:
      ignore: ["lm_head"]
      dampening_frac: 0.01
      block_size: 128
      actorder: "weight"
      config_groups:
        group_0:
          targets: ["Linear"]
          weights: {"num_bits": 4, "type": "int", "symmetric": true, "strategy": "group", "group_size": 128}
"""


def swapped(value, chance):
    """One value somewhere inside becomes another kind of thing."""
    if isinstance(value, dict | list) and value and chance.random() < 0.8:
        made, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        made[key] = swapped(value[key], chance)
        return made
    return json.loads(chance.choice(ODD))


def damaged(data, chance):
    if chance.random() < 0.7:
        with suppress(ValueError):
            return json.dumps(swapped(json.loads(data), chance)).encode()
    for _ in range(chance.randint(1, 3)):
        words = [found.span() for found in re.finditer(rb'"[^"]*"|[\w.]+|\[[^][]*]', data)]
        at = chance.randrange(len(data) + 1)
        start, stop = (
            chance.choice(words) if words and chance.random() < 0.6 else (at, at + chance.choice([0, 1, 9, 999]))
        )
        data = data[:start] + chance.choice([b"", *SCRAPS]) + data[stop:]
    return data


def read_data(file):
    tokenizer = templates.tokenizer_for(templates.source("qwen3"))
    encoder = ENCODERS.setdefault("qwen3", Encoder(lambda: tokenizer, Reading(len(tokenizer))))
    for _, row in sources.rows_of(file, encoder.columns, False) or ():
        encoder.row(row, Counter())


def read_tensors(file):
    header = file.read_bytes()
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(28))
    for source in files.open_tensors([file]).values():
        files.read(source)


def text_of(file):
    return file.read_bytes().decode(errors="surrogateescape")


ENCODERS = {}
HEADER = save({"a": torch.zeros(2, 3), "b": torch.zeros(2, dtype=torch.bfloat16)}, {"format": "pt"})[8:-28]
TABLE = b'Whales\nid,prompt,completion\n1,"Q, ""q""",A\n2,"[{""role"": ""user"", ""content"": ""Q""}]",B\n'
PARSERS = {
    **{f"rows-{n}.jsonl": (json.dumps(row).encode(), read_data) for n, row in enumerate(ROWS)},
    "pandas.json": (b'{"columns": ["text"], "data": [["a"]], "index": {"0": {"text": "a"}}}', read_data),
    "table.csv": (TABLE, read_data),
    "table.txt": (b'id\ttext\n1\t"a\n2\tb"\n', read_data),
    "table.csv.gz": (gzip.compress(TABLE, mtime=0), read_data),
    "model.safetensors": (HEADER, read_tensors),
    "model.index.json": (b'{"weight_map": {"a": "model.index.json"}}', hub.shards_of),
    "layout": (b"fsdp=2,ring,tp=2", lambda file: layout.parse(text_of(file), 8)),
    "mesh": (b"[[0,1],[2,3]]", lambda file: grid_of(text_of(file))),
    "recipe.yaml": (RECIPE.encode(), lambda file: recipe_of(recipe=file)),
    "recipe.json": (
        json.dumps(yaml.safe_load(RECIPE)).encode(),
        lambda file: recipe_of(recipe=file),
    ),
    "map.json": ((STORED / "map-1.json").read_bytes(), ShardingMap.load),
    "hardware.yaml": (
        (STORED / "hardware-1.yaml").read_bytes(),
        lambda file: measure.resolve(str(file), None, 2, None),
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_only_our_own_error_comes_out(tmp_path, name):
    (sound, parse), chance, refused = PARSERS[name], random.Random(name), 0
    (file := tmp_path / name).write_bytes(sound)
    parse(file)
    for _ in range(ROUNDS):
        file.write_bytes(data := damaged(sound, chance))
        try:
            parse(file)
        except ShardwrightError:
            refused += 1
        except Exception as error:
            error.add_note(f"of {data[:2000]!r}")
            raise
    assert refused
