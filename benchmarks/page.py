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
INTRODUCTION = """# Performance

These benchmarks compare Shardwright with other libraries on the same work. `make bench` writes this page,
`python -m benchmarks NAME` rewrites one section, and `make gpu` writes the last.

- A *peer* is the library that we compare with. Its runs alternate with ours, and a *turn* is one run of each. So the
  ratios are more reliable than the absolute times.
- A figure such as `3.1 (2.9 to 3.4)` is the median of the repeats, with the minimum and the maximum. A single figure is
  from one run.
- A *rank* is one process. Strings such as `fsdp=2` are [layouts](layouts.md): `ddp` and `fsdp` are data parallel,
  `ulysses` and `ring` context parallel, `tp`, `tpsp` and `odysseus` tensor parallel, `pp` pipeline parallel, and `ep`
  expert parallel.
- *Our allocator settings* make glibc's malloc keep freed memory, which speeds up CPU runs. On some processors we also
  run matmuls through oneDNN. Neither is part of our design, so the peers get them too where a section says so.
"""


def sections(text: str, marks: str = "##") -> dict[str, str]:
    return dict(re.findall(rf"^{marks} ([^\n]+)\n(.*?)(?=^{marks} |\Z)", text, re.M | re.S))


def joined(found: dict[str, str], order: tuple[str, ...], marks: str = "##") -> str:
    return "\n".join(f"{marks} {title}\n\n{found[title].strip()}\n" for title in order if title in found)


def read(page: Path = PAGE) -> dict[str, str]:
    return sections(page.read_text() if page.exists() else "")


def write(title: str, body: str, page: Path = PAGE) -> None:
    page.write_text(f"{INTRODUCTION}\n{joined(read(page) | {title: body}, TITLES)}")
