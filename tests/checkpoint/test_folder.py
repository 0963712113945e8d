"""A checkpoint is published whole, wherever its writer is killed."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from shardwright.checkpoint import folder
from shardwright.checkpoint.folder import Folder
from shardwright.errors import WriteError

NAME = "state[1]"  # which is also a glob pattern


def save(path, text):
    staging = folder.begin(path)
    (staging.new / path.name / folder.VALUES).write_text(text)
    folder.commit(staging, path, {"shapes": {}, "files": {}})


def read(path):
    found = Folder.open(path)
    found.verify([folder.VALUES])
    return (found.path / folder.VALUES).read_text()


@pytest.fixture
def path(tmp_path):
    save(path := tmp_path / "out" / NAME, "old")
    (path / "notes.txt").write_text("mine")
    return path


def test_a_kill_at_any_move_leaves_a_whole_checkpoint_and_the_users_files(path, tmp_path, monkeypatch):
    real, killed = Path.rename, []

    def snapshot():
        killed.append(shutil.copytree(path.parent, tmp_path / f"killed-{len(killed)}"))

    def rename(source, target):
        snapshot()
        moved = real(source, target)
        snapshot()
        return moved

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        save(path, "new")
    seen = [read(out / NAME) for out in killed]
    assert seen == ["old"] * seen.count("old") + ["new"] * seen.count("new")
    assert {*seen} == {"old", "new"}
    for out in killed:
        save(out / NAME, "next")
        assert (read(out / NAME), (out / NAME / "notes.txt").read_text(), os.listdir(out)) == ("next", "mine", [NAME])


@pytest.mark.parametrize("failing", range(1, 5))
def test_a_move_that_fails_puts_the_old_checkpoint_back(path, monkeypatch, failing):
    real, count = Path.rename, itertools.count()

    def rename(source, target):
        if next(count) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(WriteError, match="Input/output error"):
        save(path, "new")
    assert (read(path), (path / "notes.txt").read_text(), os.listdir(path.parent)) == ("old", "mine", [NAME])
