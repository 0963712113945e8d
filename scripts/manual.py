"""Runs the examples of each page of the docs in order, in a folder of its own: python -m scripts.manual [PAGE ...]

It runs them with the `shardwright` that is installed beside this Python, so it can test a wheel.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
WITHOUT = ("design.md", "performance.md", "tutorial.md")  # theirs are `make test`, the benchmarks and scripts.tutorial
RUNNERS = {"sh": ["bash", "-e"], "python": [sys.executable]}
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# Placeholders, other programs, and files or models that a fresh clone on two cores does not have.
NEEDS_MORE = re.compile(
    r"\b(MODEL|YOU|vllm|llama-server|ollama|lm_eval|tests\.simulated|Qwen3-30B|wiki\.test\.raw|questions\.jsonl)\b"
)


def examples(page: Path) -> list[tuple[str, str]]:
    """The language and code of the page's first example, and of each later one that is whole."""
    first, *later = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)
    whole = [(language, code) for language, code in later if language == "sh" or code.startswith("import ")]
    return [first, *((language, code) for language, code in whole if not NEEDS_MORE.search(code))]


def runs(page: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "README.md", folder)
        for number, (language, code) in enumerate(examples(page), 1):
            (script := Path(folder, "example")).write_text(code)
            began = time.perf_counter()
            status = subprocess.run([*RUNNERS[language], script], cwd=folder, env=ENVIRONMENT).returncode
            seconds = time.perf_counter() - began
            print(f"{page.name}, example {number}: {'FAILED' if status else 'ran'} in {seconds:.0f} s", flush=True)
            if status:
                return False
    return True


if __name__ == "__main__":
    pages = map(Path, sys.argv[1:]) if sys.argv[1:] else sorted((ROOT / "docs").glob("*.md"))
    failed = [page.name for page in pages if page.name not in WITHOUT and not runs(page)]
    sys.exit(f"failed: {failed}" if failed else 0)
