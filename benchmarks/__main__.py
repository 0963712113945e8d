"""python -m benchmarks [--repeats N] [NAME ...]: runs each benchmark, and rewrites its section of the page."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import harness, page

NAMES = (
    "training",
    "chats",
    "gains",
    "compiling",
    "overhead",
    "layouts",
    "pipeline",
    "experts",
    "hybrids",
    "long_hybrid",
    "qlora",
    "objectives",
    "sampling",
    "grpo",
    "images",
    "reward_models",
    "context",
    "length",
    "quantizing",
    "quantization_error",
    "large_block",
    "loading",
    "reading",
    "planning",
)
TEXTS = (
    "a folder with wiki.valid.raw and wiki.test.raw of WikiText-2, Project Gutenberg's moby_dick.txt, "
    "and oasst1_val.jsonl: OpenAssistant's validation chats as rows of messages"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--text", type=Path, help=TEXTS)
    parser.add_argument("--keep", type=Path, help="a folder for the files. quantization_error resumes from it")
    asked = parser.parse_args()
    if unknown := set(asked.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in asked.names or NAMES:
        module = import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as scratch:
            (folder := Path(asked.keep or scratch, name).absolute()).mkdir(parents=True, exist_ok=True)
            body = module.section(bench := harness.Bench(folder, asked.repeats, asked.text))
        print(body)
        title = getattr(module, "TITLE", name.replace("_", " ").capitalize())
        page.write(title, f"{harness.machine()}\n\n{body}", headlines=bench.headlines)


if __name__ == "__main__":
    main()
