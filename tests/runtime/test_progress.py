import threading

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
