"""docs/performance.md, which is rewritten a section at a time."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

PAGE = Path("docs/performance.md")
TITLES = (
    "Method",
    "Training",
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
    "Sampling",
    "GRPO",
    "Images",
    "Reward models",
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
HEADER = """| job | peer | our speed, relative to the peer's | our memory, relative to the peer's |
| --- | --- | --- | --- |"""
METHOD = """`make bench` writes this page, `python -m benchmarks NAME` rewrites one section and its rows of the first table, and
`make gpu` writes the last section.

- A *peer* is the library that we compare with. Its runs alternate with ours, and a *turn* is one run of each. So the
  ratios are more reliable than the absolute times.
- A figure such as `3.1 (2.9 to 3.4)` is the median of the turns, with the minimum and the maximum. A ratio whose range
  includes 1 is a *draw*. A single figure is from one run. The first table's memory compares peaks.
- A *rank* is one process. Strings such as `fsdp=2` are [layouts](layouts.md): `ddp` and `fsdp` are data parallel,
  `ulysses` and `ring` context parallel, `tp`, `tpsp` and `odysseus` tensor parallel, `pp` pipeline parallel, and `ep`
  expert parallel.
- *Our allocator settings* make glibc's malloc keep freed memory, which speeds up CPU runs. On some processors we also
  run matmuls through oneDNN. Neither is part of our design, so the peers get them too where a section says so.
- The ratios depend on the processor. On AMD's with AVX-512, [our attention](design.md#speed) runs through oneDNN too,
  and a peer's fused attention cannot. There our lead in training is larger: about 1.2 on the dense step, 1.4 under
  `tp`, and 1.5 on chats and under `ep`."""


def sections(text: str, marks: str = "##") -> dict[str, str]:
    return dict(re.findall(rf"^{marks} ([^\n]+)\n(.*?)(?=^{marks} |\Z)", text, re.M | re.S))


def joined(found: dict[str, str], order: tuple[str, ...], marks: str = "##") -> str:
    return "\n".join(f"{marks} {title}\n\n{found[title].strip()}\n" for title in order if title in found)


def read(page: Path = PAGE) -> dict[str, str]:
    return sections(page.read_text() if page.exists() else "")


def anchor(title: str) -> str:
    return "#" + title.lower().replace(" ", "-")


def summary(rows: dict[str, list[Sequence[str]]], found: dict[str, str]) -> str:
    """The first table. `rows` are by their sections, each of which begins with its machine."""
    machines = {title: found[title].strip().partition("\n")[0] for title in TITLES if rows.get(title)}
    if not machines:
        return ""
    usual = Counter(machine for title, machine in machines.items() for _ in rows[title]).most_common(1)[0][0]
    lines = [
        f"| [{job}]({anchor(title)}){' †' * (machine != usual)} | {' | '.join(cells)} |"
        for title, machine in machines.items()
        for job, *cells in rows[title]
    ]
    others = "\nA row with † is from another machine, which its section names." * (len(set(machines.values())) > 1)
    return "\n".join([f"Each job links to its method. {usual}{others}\n", HEADER, *lines, "", ""])


def write(title: str, body: str, page: Path = PAGE, headlines: Sequence[Sequence[str]] = ()) -> None:
    opening, titles = page.read_text().partition("\n## ")[0] if page.exists() else "", {anchor(x): x for x in TITLES}
    rows: dict[str, list[Sequence[str]]] = {}
    for job, link, cells in re.findall(r"^\| \[(.*?)]\((#.*?)\)(?: †)? \| (.*) \|$", opening, re.M):
        rows.setdefault(titles[link], []).append([job, *cells.split(" | ")])
    found = read(page) | {"Method": METHOD, title: body}
    page.write_text(f"# Performance\n\n{summary(rows | {title: list(headlines)}, found)}{joined(found, TITLES)}")
