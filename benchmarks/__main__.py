"""python -m benchmarks [--repeats N] [NAME ...]: runs each benchmark, and rewrites its section of the page."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import harness, page

NAMES = (
    "training",
    "layouts",
    "experts",
    "hybrids",
    "qlora",
    "context",
    "length",
    "quantizing",
    "loading",
    "reading",
    "planning",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--text", type=Path, help="a folder with wiki.valid.raw and wiki.test.raw of WikiText-2")
    asked = parser.parse_args()
    if unknown := set(asked.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in asked.names or NAMES:
        with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
            body = import_module(f"benchmarks.{name}").section(harness.Bench(Path(folder), asked.repeats, asked.text))
        print(body)
        page.write({"qlora": "QLoRA"}.get(name, name.title()), f"{harness.machine()}\n\n{body}")


if __name__ == "__main__":
    main()
