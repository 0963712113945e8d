from contextlib import nullcontext
from unittest.mock import Mock

import huggingface_hub
import pytest

import shardwright as sw
from shardwright.weights import hub


def test_a_hub_that_cannot_be_reached_is_named(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(sw.ShardwrightError, match="the hub cannot be reached"):
        hub.ModelFiles("whales/orca", tmp_path, on_hub=True).weight_files()


@pytest.mark.parametrize(("lacking", "loads"), [("preprocessor_config.json", True), ("chat_template.jinja", False)])
def test_an_offline_cache_may_lack_only_what_text_does_not_need(tmp_path, monkeypatch, lacking, loads):
    def offline(*args, **kwargs):
        error = huggingface_hub.errors.LocalEntryNotFoundError("incomplete")
        error.snapshot_path = str(tmp_path)
        raise error

    for name in (names := ["config.json", "tokenizer.json"]):
        (tmp_path / name).touch()
    listed = [Mock(path=name) for name in (*names, lacking)]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *args, **kwargs: listed, raising=False)
    with nullcontext() if loads else pytest.raises(sw.ShardwrightError, match="the hub cannot be reached"):
        assert hub.locate("whales/orca").folder == tmp_path


def test_a_mirror_that_lists_branches_alone_gives_the_files_of_one_commit(tmp_path, monkeypatch):
    asked, errors = [], huggingface_hub.errors

    def unlisted(*args, **kwargs):
        raise errors.LocalEntryNotFoundError("no list") from errors.HfHubHTTPError("404", response=Mock())

    def download(name, file, revision):
        asked.append((file, revision))
        return tmp_path / "abc123" / file

    files = ["additional_chat_templates/tools.jinja", "config.json", "model.safetensors", "modeling_orca.py"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unlisted)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *args, **kwargs: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub.locate("whales/orca", "main").folder == tmp_path / "abc123"
    assert asked == [(files[0], "main"), ("config.json", "abc123")]
