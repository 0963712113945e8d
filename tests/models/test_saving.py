import errno
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright as sw
from shardwright.runtime.comm import control
from shardwright.weights import writing
from tests.support import tiny
from tests.support.equal import ranks_of


def tensors_in(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert ours[key].dtype == value.dtype, key
        assert torch.equal(ours[key], value), key


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=3", "ddp=2,tp=2", "fsdp=2,odysseus=2", "fsdp=2,pp=2"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral"])
@pytest.mark.sample
def test_a_model_is_saved_bit_for_bit_under_its_own_keys(on_ranks, folder_of, tmp_path, family, layout):
    source = folder_of(family)
    on_ranks(ranks_of(layout), lambda: sw.save(sw.load(source, layout, "bfloat16", grad_checkpoint=True), tmp_path))
    assert_same_tensors(tensors_in(tmp_path), tensors_in(source))
    assert sorted(os.listdir(tmp_path)) == sorted([*os.listdir(source), ".shardwright.json", "README.md"])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_parallelized_model_is_saved_as_save_pretrained_would(on_ranks, folder_of, tmp_path, family):
    on_ranks(2, lambda: sw.save(sw.parallelize(tiny.model(family), "fsdp"), tmp_path))
    assert_same_tensors(tensors_in(tmp_path), tensors_in(folder_of(family)))


@pytest.mark.parametrize(
    ("loaded", "asked", "saved"),
    [
        (None, None, "bfloat16"),
        ("bfloat16", None, "bfloat16"),
        ("float32", None, "float32"),
        ("float32", "bfloat16", "bfloat16"),
    ],
)
def test_the_type_is_the_sources_unless_one_was_asked_for_by_name(tmp_path, loaded, asked, saved):
    tiny.model().bfloat16().save_pretrained(tmp_path / "source")
    sw.save(sw.load(tmp_path / "source", dtype=loaded), tmp_path / "out", asked)
    assert {value.dtype for value in tensors_in(tmp_path / "out").values()} == {getattr(torch, saved)}
    assert AutoConfig.from_pretrained(tmp_path / "out").dtype == getattr(torch, saved)


def test_shards_replace_a_single_file_and_leave_other_files(folder_of, tmp_path, monkeypatch):
    tiny.model(seed=1).save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(writing, "SHARD_BYTES", 50_000)
    sw.save(sw.load(folder_of(), dtype="float32"), tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_same_tensors(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), tiny.model().state_dict())


@pytest.mark.parametrize("failing", ["add", "rename"])
def test_a_failed_save_is_an_error_on_all_ranks_and_leaves_what_was_there(on_ranks, folder_of, tmp_path, failing):
    tiny.model(seed=1).save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def main(source):
        owner, calls = {"add": writing.Shards, "rename": Path}[failing], []
        original = getattr(owner, failing)

        def fail_sixth(*args):
            calls.append(None)
            if len(calls) == 6:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*args)

        model = sw.load(source, "fsdp")
        with patch.object(owner, failing, fail_sixth), pytest.raises(sw.ShardwrightError, match="No space left"):
            sw.save(model, tmp_path)

    on_ranks(2, main, folder_of())
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_saving_on_rank_zero_alone_is_refused_while_the_others_wait(on_ranks, folder_of, tmp_path):
    def main(source):
        model = sw.load(source, "fsdp")
        if dist.get_rank() == 0:
            with (
                patch.object(control, "LONE_CALL_SECONDS", 0.5),
                pytest.raises(sw.ShardwrightError, match="every rank must"),
            ):
                sw.save(model, tmp_path)
        dist.barrier()
        sw.save(model, tmp_path)

    on_ranks(2, main, folder_of())
    assert_same_tensors(tensors_in(tmp_path), tensors_in(folder_of()))
