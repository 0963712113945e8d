import io
import sys
import threading

from shardwright.cli import running
from shardwright.runtime import progress


def test_long_work_is_announced_and_short_work_is_not(monkeypatch):
    said, heard = [], threading.Event()
    monkeypatch.setattr(progress.log, "info", lambda line: said.append(line) or heard.set())
    with progress.announced("short"):
        pass
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    with progress.announced("long"):
        assert heard.wait(60)
    assert {line.partition(":")[0] for line in said} == {"long"}


def test_without_a_terminal_a_long_job_logs_its_first_and_last_step_as_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(running, "LINE_SECONDS", 600)
    with running._progress() as show:
        for done in range(40, 101):
            show(done, 100, "loss\x1b[2J")
    assert capsys.readouterr().err == "[rank 0] 41/100  loss\\x1b[2J\n[rank 0] 100/100  loss\\x1b[2J\n"


def test_a_terminal_gets_a_bar_whose_status_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with running._progress() as show:
        for done in range(4):
            show(done, 3, "[red]loss\x1b[2J")
    assert "3/3" in terminal.getvalue()
    assert "[red]loss\\x1b[2J" in terminal.getvalue()
    assert "[rank 0]" not in terminal.getvalue()
