"""python -m benchmarks [--repeats N] [NAME ...]: runs each benchmark, and rewrites its section of the page."""

import argparse
import re
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import harness

PAGE = Path("docs/performance.md")
NAMES = ("training", "layouts", "context", "length", "quantizing", "loading", "planning")
INTRODUCTION = """# Performance

`make bench` writes this page; `python -m benchmarks NAME` rewrites one section. It uses GPUs where there are some.
We and the peers take turns on the same work, so trust the ratios more than the seconds. A figure such as
`3.1 (2.9 to 3.4)` is the median of the repeats, with the least and the most; a lone figure is of one run.
"""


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
        old = PAGE.read_text() if PAGE.exists() else ""
        sections = {title.lower(): text for title, text in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", old, re.M | re.S)}
        sections[name] = f"{harness.machine()}\n\n{body}"
        parts = [f"## {key.title()}\n\n{sections[key].strip()}\n" for key in NAMES if key in sections]
        PAGE.write_text("\n".join([INTRODUCTION, *parts]))


if __name__ == "__main__":
    main()
