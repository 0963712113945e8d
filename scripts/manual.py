"""Runs the first example of each page of the docs, in a folder of its own: python -m scripts.manual [PAGE ...]"""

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


def runs(page):
    language, code = re.search(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S).groups()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "README.md", folder)
        (script := Path(folder, "example")).write_text(code)
        began = time.perf_counter()
        status = subprocess.run([*RUNNERS[language], script], cwd=folder, env=environment).returncode
    print(f"{page.name}: {'FAILED' if status else 'ran'} in {time.perf_counter() - began:.0f} s", flush=True)
    return not status


if __name__ == "__main__":
    pages = map(Path, sys.argv[1:]) if sys.argv[1:] else sorted((ROOT / "docs").glob("*.md"))
    failed = [page.name for page in pages if page.name not in WITHOUT and not runs(page)]
    sys.exit(f"failed: {failed}" if failed else 0)
