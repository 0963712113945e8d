"""What earlier releases stored still opens. The jobs' own tests resume the stored runs and quantizations."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import shardwright as sw
from shardwright.checkpoint import migrations
from shardwright.checkpoint.folder import Folder, recover
from shardwright.runtime import output
from tests.support.modules import Stack, assert_mapped_equal

STORED = Path(__file__).parents[1] / "stored"


def test_a_manifest_in_format_1_tells_our_files_from_the_users(tmp_path):
    out = shutil.copytree(STORED / "runs-2" / "run", tmp_path / "out")
    with output.owning(out) as owner:
        assert owner.ours().keys() == {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}
        (out / "generation_config.json").write_text("{}")
        assert owner.ours().keys() == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_model_that_a_release_left_half_published_is_finished(tmp_path):
    """It was killed as it replaced the files a and b by a and c."""
    with output.owning(out := shutil.copytree(STORED / "half-published-1", tmp_path / "out")) as owner:
        assert owner.ours().keys() == {"a", "c"}
    found = {file.name: file.read_text() for file in out.iterdir() if file.name != output.MANIFEST}
    assert found == {"a": "new", "c": "new", "notes.txt": "mine"}


def test_a_checkpoint_that_a_release_was_replacing_opens_and_is_put_back(tmp_path):
    for kind in ("replaced", "partial"):
        shutil.copytree(STORED / "checkpoint-1", tmp_path / f".checkpoint-1.{kind}")
    assert Folder.open(tmp_path / "checkpoint-1").values()["extra"]["step"] == 1
    recover(tmp_path, "checkpoint-[0-9]*")
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    assert Folder.open(tmp_path / "checkpoint-1").record["history"] == {"serial": 0}


@pytest.mark.parametrize(("size", "weights"), [(16, {}), ("channel", {"strategy": "channel", "size": None})])
def test_quantization_settings_of_format_1_become_those_that_format_2_stored(size, weights):
    first, second = (json.loads((STORED / f"quantizing-{n}" / "progress.json").read_text()) for n in (1, 2))
    first["run"]["settings"]["group_size"] = size
    second["run"]["settings"]["groups"][0]["weights"] |= weights
    assert migrations.quantization_progress(first)["run"]["settings"] == second["run"]["settings"]


def test_a_map_that_the_first_release_searched_for_runs_with_its_predicted_traffic(on_ranks):
    file, rows = STORED / "map-1-searched.json", torch.randn(5, 6, generator=torch.Generator().manual_seed(1))
    predicted = sw.ShardingMap.load(file).prediction["bytes_sent"]
    assert on_ranks(2, assert_mapped_equal, Stack(inner=8), rows, file, None) == [predicted] * 2
