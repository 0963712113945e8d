"""Runs the commands of docs/tutorial.md, and rewrites their outputs and its picture: python -m scripts.tutorial

The picture needs `chromium`.
"""

import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from scripts.manual import ENVIRONMENT, ROOT
from tests.support import browser

PAGE = ROOT / "docs" / "tutorial.md"
STEP = re.compile(r"^```sh\n(.*?)^```\n\n```text\n(.*?)^```", re.M | re.S)
SHOWN_LINES = 14


def executed(page: str, folder: Path) -> list[str]:
    """Runs a page's commands in this folder, and returns what each block printed."""
    (folder / "examples").symlink_to(ROOT / "examples")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    outputs = []
    for commands, _ in STEP.findall(page):
        script = "trap 'jobs -p | xargs -r kill' ERR\n" + commands.replace("8000", port)
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        print(f"$ {commands}{done.stderr}{done.stdout}", flush=True)
        done.check_returncode()
        outputs.append(done.stdout or done.stderr)
    return outputs


def main() -> None:
    page, began = PAGE.read_text(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        outputs = iter(executed(page, Path(folder)))
        minutes = (time.perf_counter() - began) / 60
        picture = f"--screenshot={PAGE.with_name('report.png')}", "--window-size=1000,760", "--hide-scrollbars"
        browser.opened(Path(folder, "reinforced", "report.html"), *picture)

    def refreshed(step: re.Match[str]) -> str:
        lines = next(outputs).replace(f"{folder}/", "").splitlines()[-SHOWN_LINES:]
        return "```sh\n{}```\n\n```text\n{}\n```".format(step[1], "\n".join(line.rstrip() for line in lines).strip())

    PAGE.write_text(re.sub(r"in \d+ minutes", f"in {minutes:.0f} minutes", STEP.sub(refreshed, page)))


if __name__ == "__main__":
    main()
