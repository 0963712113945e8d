import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardwright as sw
from shardwright.checkpoint import folder as state_folder
from shardwright.weights import shards
from tests.support import oracle, tiny
from tests.support.equal import assert_close, ranks_of, whole
from tests.support.options import export

STORED = Path(__file__).parents[1] / "stored"


def prepared(model):
    """With a frozen parameter, and one that no step uses."""
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    model.model.layers[1].spare = torch.nn.Parameter(torch.ones(3))
    return model


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-4} | options)


def steps(model, optimizer, seeds):
    for seed in seeds:
        sw.forward_backward(model, tiny.plain(seed=seed))
        optimizer.step()
        optimizer.zero_grad()


def start(folder, layout, path, **options):
    model = sw.parallelize(prepared(oracle.load(folder)), layout, **options)
    steps(model, optimizer := adamw(model, fused=True), [0, 1])
    torch.manual_seed(5)
    shards.FILE_BYTES, before = 20_000, shards.FILE_BYTES
    sw.save_state(path, model, optimizer, {"step": 2, "order": (torch.arange(3), "a")})
    shards.FILE_BYTES = before


def go_on(folder, layout, path):
    reference = prepared(oracle.load(folder))
    theirs = adamw(reference)
    for seed in range(3):
        oracle.run(reference, tiny.plain(seed=seed))
        theirs.step()
    model = sw.parallelize(prepared(tiny.model(seed=9)), layout)
    extra = sw.load_state(path, model, optimizer := adamw(model, lr=5.0, foreach=True))
    assert (extra["step"], extra["order"][0].tolist()) == (2, [0, 1, 2])
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))
    steps(model, optimizer, [2])
    for name, parameter in model.named_parameters():
        assert_close(whole(parameter), reference.get_parameter(name), name)
        expected = theirs.state[reference.get_parameter(name)]
        assert optimizer.state[parameter].keys() == expected.keys(), name
        for key, value in expected.items():
            assert_close(whole(optimizer.state[parameter][key]), value, f"{name} {key}", floor=1e-8)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fsdp=2", "tp=3"),
        ("pp=2,tp=2", "ring=2"),
        ("fsdp=2,odysseus=2", "fsdp=1"),
        ("ddp=2", "pp=3"),
        ("fsdp=1", "tpsp=2,ulysses=2"),
    ],
)
@pytest.mark.sample(3)
def test_another_layout_goes_on_as_one_process_would(on_ranks, folder_of, tmp_path, first, second):
    for work, layout in ((start, first), (go_on, second)):
        if ranks_of(layout) == 1:
            work(folder_of(), layout, tmp_path / "state")
        else:
            on_ranks(ranks_of(layout), work, folder_of(), layout, tmp_path / "state")


def test_hosts_that_share_no_folder_save_and_load_through_rank_zero(on_ranks, folder_of, tmp_path):
    def main(folder):
        from unittest.mock import patch

        exists = Path.exists
        with patch.object(
            Path, "exists", lambda path: exists(path) and not (dist.get_rank() and tmp_path in path.parents)
        ):
            start(folder, "fsdp=2", tmp_path / "state")
            go_on(folder, "tp=2", tmp_path / "state")

    on_ranks(2, main, folder_of())
    assert all(int(file.name[6:11]) % 2 for file in (tmp_path / "state").glob("shard-*"))


def test_torchs_own_reader_opens_it(on_ranks, folder_of, tmp_path):
    on_ranks(2, start, folder_of(), "tp=2", tmp_path / "state")
    found = {"model.model.layers.0.mlp.up_proj.weight": torch.empty(53, 36)}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "state")), no_dist=True)
    assert torch.equal(*found.values(), oracle.load(folder_of()).model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_export_gives_the_files_that_save_does(on_ranks, tmp_path, family):
    def main():
        model = sw.load(tmp_path / "source", "fsdp=2")
        steps(model, optimizer := adamw(model), [0])
        sw.save_state(tmp_path / "state", model, optimizer)
        sw.save(model, tmp_path / "saved")

    tiny.model(family).bfloat16().save_pretrained(tmp_path / "source")
    on_ranks(2, main)
    export(tmp_path / "state", tmp_path / "out")
    saved, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("saved", "out"))
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    assert (tmp_path / "out" / "config.json").read_text() == (tmp_path / "saved" / "config.json").read_text()


@pytest.fixture
def loose(tmp_path):
    shutil.copytree(STORED / "checkpoint-1", tmp_path / "state")
    model = sw.load(STORED / "model", dtype="float32")
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == wide]} for wide in (True, False)]
    return tmp_path / "state", model, torch.optim.AdamW(groups)


@pytest.mark.parametrize("pattern", ["shard-00002*", "values.pt", "state.json", "config.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_a_damaged_file_is_named_and_nothing_is_changed(loose, pattern, damage):
    (file,) = loose[0].glob(pattern)
    data, before = file.read_bytes(), loose[1].lm_head.weight.clone()
    file.unlink()
    if damage != "gone":
        file.write_bytes(
            data[:-9] if damage == "cut" else data.replace(b"1", b"2", 9).replace(b'"version": 2', b'"version": 1')
        )
    with pytest.raises(sw.ShardwrightError, match=file.name):
        sw.load_state(*loose)
    assert torch.equal(loose[1].lm_head.weight, before)


def test_mistakes_are_refused_and_spare_what_is_there(loose, folder_of):
    path, model, optimizer = loose
    other = sw.load(folder_of())
    for call, message in [
        (lambda: sw.load_state(path, other, adamw(other)), "is of another model"),
        (lambda: sw.load_state(path, model, adamw(model)), "make the optimizer as that run did"),
        (lambda: sw.save_state(path, model, adamw(other)), "make it after the layout"),
        (lambda: sw.save_state(path, model, optimizer, extra=print), "only code could restore"),
        (lambda: sw.save_state(path.parent, model, optimizer), "holds something other than"),
        (lambda: sw.load_state(path.parent, model, optimizer), f"such as {path}"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            call()
    assert sw.load_state(*loose)["step"] == 1
    (path / "notes.txt").write_text("mine")
    sw.save_state(path, model, optimizer, 7)
    assert (sw.load_state(*loose), (path / "notes.txt").read_text()) == (7, "mine")
    assert [file.name for file in path.parent.iterdir()] == ["state"]
    (path / state_folder.RECORD).write_text(json.dumps({"version": 99}))
    with pytest.raises(sw.ShardwrightError, match="upgrade shardwright"):
        sw.load_state(*loose)
