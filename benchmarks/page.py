"""docs/performance.md, which is rewritten a section at a time."""

import re
from pathlib import Path

PAGE = Path("docs/performance.md")
TITLES = (
    "Training",
    "Training with AVX-512",
    "Training with oneDNN",
    "Chats",
    "Gains",
    "Compiling",
    "Overhead",
    "Layouts",
    "Pipeline",
    "Experts",
    "Hybrids",
    "Long hybrid",
    "QLoRA",
    "Objectives",
    "Context",
    "Length",
    "Quantizing",
    "Quantization error",
    "Large block",
    "Loading",
    "Reading",
    "Planning",
    "GPU",
)
INTRODUCTION = """# Performance

`make bench` writes this page; `python -m benchmarks NAME` rewrites one section, and `make gpu` the last.
We and the peers take turns on the same work, so trust the ratios more than the seconds. A figure such as
`3.1 (2.9 to 3.4)` is the median of the repeats, with the least and the most; a lone figure is of one run.
"""


def sections(text: str, marks: str = "##") -> dict[str, str]:
    return dict(re.findall(rf"^{marks} ([^\n]+)\n(.*?)(?=^{marks} |\Z)", text, re.M | re.S))


def joined(found: dict[str, str], order: tuple[str, ...], marks: str = "##") -> str:
    return "\n".join(f"{marks} {title}\n\n{found[title].strip()}\n" for title in order if title in found)


def read(page: Path = PAGE) -> dict[str, str]:
    return sections(page.read_text() if page.exists() else "")


def write(title: str, body: str, page: Path = PAGE) -> None:
    page.write_text(f"{INTRODUCTION}\n{joined(read(page) | {title: body}, TITLES)}")
