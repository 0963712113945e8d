"""Splits chats into train.jsonl and held_out.jsonl by their first message: split_chats.py FILE"""

import json
import sys
import zlib

with open(sys.argv[1], "rb") as rows, open("train.jsonl", "wb") as train, open("held_out.jsonl", "wb") as held_out:
    for row in rows:
        first = json.loads(row)["messages"][0]["content"]
        (train if zlib.crc32(first.encode()) % 20 else held_out).write(row)
