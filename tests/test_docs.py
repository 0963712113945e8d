import re
import shlex
from pathlib import Path

from typer.main import get_command

from shardwright.cli.main import app

ROOT = Path(__file__).parents[1]


def test_the_docs_commands_have_real_flags_and_their_links_lead_somewhere():
    commands, count = get_command(app).commands, 0
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for line in re.findall(r"^shardwright (\w.*)", text.replace("\\\n", ""), re.M):
            command, *words = shlex.split(line, comments=True)
            flags = {flag for one in commands[command].params for flag in (*one.opts, *one.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= flags, line
            count += 1
        for target in re.findall(r"]\(([^)#:]+)[)#]", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert count > 10
