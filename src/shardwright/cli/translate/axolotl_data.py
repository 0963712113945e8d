"""axolotl's data sets, as values of `--data`."""

import re
from os.path import isdir, lexists
from typing import Any

from shardwright.cli.translate.keys import Keys, listed, with_view

ALPACA = {"instruction": "instruction", "input": "input", "output": "output", "format": "alpaca"}
PAIR = {"chosen": "chosen", "rejected": "rejected", "system": "system"}
# The types that go by the name of a format and one of these, such as llama3.ultra.
PREFERENCES = {
    "intel": {"instruction": "question"} | PAIR,
    "icr": {"instruction": "input"} | PAIR,
    "prompt_pairs": {"instruction": "prompt"} | PAIR,
    "argilla": {
        "instruction": "instruction",
        "chosen": "chosen_response",
        "rejected": "rejected_response",
        "system": "system",
    },
}
UNPAIRED = {"ultra": {"instruction": "prompt", "output": "completion", "label": "label", "system": "system"}}
ROLES = {
    "system": {"system"},
    "user": {"user", "human", "prompter"},
    "assistant": {"assistant", "gpt", "model", "bot", "chatgpt"},
    "tool": {"tool", "ipython", "observation"},
}


def names(keys: Keys, key: str, option: str) -> list[str]:
    """Returns the values of `option` for the data sets under `key`."""
    given, found = keys.take(key, []), []
    for index, entry in enumerate([{"path": given}] if isinstance(given, str) else given):
        with keys.inner(f"{key}[{index}]", entry, option) as one:
            places, rows = _places(one, option)
            view = _view(one, "pretrain" if key == "pretraining_dataset" else None, option)
            if rows and len(places) > 1:
                one.refuse("split", "we slice one file at a time; name one", option)
            found += [with_view(place, view | {"rows": rows}) for place in places]
    return found


def _places(one: Keys, option: str) -> tuple[list[str], str | None]:
    """The files or the hub's name, and how many of their rows are read."""
    path, files, split = str(one.take("path", "")), listed(one.take("data_files")), str(one.take("split", ""))
    subset, is_local = one.take("name"), lexists(path) or "://" in path or path.startswith((".", "/", "~"))
    is_file = is_local or path.count("/") != 1 or re.search(r"\.(jsonl?|csv|parquet|arrow|txt)$", path)
    one.ignore("a file's format is told by its content", "ds_type")
    one.lack("name the data set's files by an hf:// URL", "revision trust_remote_code", [False, "main"])
    one.lack("give a slice as the split", "shards shards_idx preprocess_shards skip")
    if not (files or is_file):
        return [path + (f"@{subset}" if subset else "") + (f":{split}" if split else "")], None
    name, rows = found.groups() if (found := re.fullmatch(r"(\w*)(?:\[0?:(\d+)\])?", split)) else (None, None)
    if name not in ("", "train") and not (name and isdir(path)):
        one.refuse("split", "of files we take all the rows, or the first N as train[:N]; write that", option)
    if files:
        return [file if is_file else f"hf://datasets/{path}/{file}" for file in files], rows
    return [f"{path}/{name}" if name and isdir(f"{path}/{name}") else path], rows


def _view(one: Keys, default: str | None, option: str) -> dict[str, Any]:
    kind, objective = one.take("type", default), one.result.values.get("objective", "sft")
    family, _, strategy = str(kind).partition(".")
    if not kind:  # rows that are tokenized, or as TRL takes them
        return {}
    if kind == "alpaca":
        return ALPACA
    if kind in ("completion", "pretrain"):
        return {"text": one.take("field") or one.take("text_column", "text")}
    if kind == "bradley_terry.chat_template":
        return PREFERENCES["icr"]
    if family in ("chatml", "llama3") and strategy in (known := UNPAIRED if objective == "kto" else PREFERENCES):
        one.set(chat_template=family)
        return known[strategy]
    if family == "chat_template" and strategy in ("", "default"):
        return _chat(one, objective, option)
    one.refuse(
        "type",
        f"we lack {kind!s:.60}; use chat_template, alpaca or completion, "
        "or leave it out for rows that docs/data.md lists",
        option,
    )
    return {}


def _chat(one: Keys, objective: str, option: str) -> dict[str, Any]:
    usual = ["chosen", "rejected", "system"] if objective == "dpo" else ["tools", "system", "images"]
    fields = {name: one.take(f"field_{name}", name) for name in ("messages", *usual)}
    with one.inner("message_property_mappings", one.take("message_property_mappings", {}), option) as names:
        role, content = (
            names.take("role", one.take("message_field_role")),
            names.take("content", one.take("message_field_content")),
        )
    if role not in (None, "role", "from") or content not in (None, "content", "value"):
        one.refuse(
            "message_property_mappings",
            "we read a message's role or from, and its content or value; rename its keys",
            option,
        )
    for role, given in one.take("roles", {}).items():
        if not set(listed(given)) <= ROLES.get(role, set()):
            one.refuse(
                f"roles.{role}",
                f"we know it as {', '.join(sorted(ROLES.get(role, ROLES)))}; rename it in the rows",
                option,
            )
    one.lack(
        "name it reasoning_content, reasoning or thinking",
        "field_thinking",
        ["reasoning_content", "reasoning", "thinking"],
    )
    one.ignore("we find what a template needs by probing it", "template_thinking_key split_thinking")
    one.lack("give the answers that are not to be learned a weight of 0", "roles_to_train", [["assistant"], ["gpt"]])
    one.lack("use turn, since an answer's stop is always trained on", "train_on_eos train_on_eot", ["turn"])
    one.lack("name it train, training or weight", "message_field_training", ["train", "training", "weight"])
    one.lack("give one chat_template for the whole run", "chat_template chat_template_jinja", ["tokenizer_default"])
    one.lack("remove those messages from the rows", "drop_system_message")
    return {} if all(name == column for name, column in fields.items()) else fields
