import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import shardwright as sw
from shardwright.models import loading
from shardwright.weights import files
from tests.support import oracle, published, tiny
from tests.support.equal import assert_equal, assert_step, ranks_of, whole


def edited(source, target, edit):
    shutil.copytree(source, target)
    tensors = load_file(target / "model.safetensors")
    save_file(edit(tensors) or tensors, target / "model.safetensors", {"format": "pt"})
    return str(target)


def assert_as_from_pretrained(folder, layout, dtype="float32", **options):
    torch.use_deterministic_algorithms(True)  # new memory is then filled with NaN
    try:
        model = sw.load(folder, layout, dtype, trainable=False, **options)
    finally:
        torch.use_deterministic_algorithms(False)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    theirs = dict(reference.named_parameters(remove_duplicate=False)) | dict(reference.named_buffers())
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(whole(tensor), theirs[name]), name
    assert not model.training
    if "pp" not in layout:
        assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=3", "fsdp=2,tp=2", "fsdp=2,odysseus=2", "pp=2"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.sample
def test_values_and_buffers_are_those_of_from_pretrained(on_ranks, folder_of, family, layout, broadcast):
    on_ranks(ranks_of(layout), assert_as_from_pretrained, folder_of(family), layout, "bfloat16", broadcast=broadcast)


@pytest.mark.parametrize("layout", ["fsdp", "pp"])
@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_stored_head_ties_as_in_from_pretrained(on_ranks, folder_of, tmp_path, head, layout):
    def edit(tensors):
        embedding = (
            tensors.pop("model.embed_tokens.weight") if head == "alone" else tensors["model.embed_tokens.weight"]
        )
        tensors["lm_head.weight"] = embedding * (2 if head == "different" else 1)

    folder = edited(folder_of(), tmp_path / "model", edit)
    on_ranks(2, assert_as_from_pretrained, folder, layout)
    on_ranks(2, assert_equal, folder, layout, [tiny.plain()])


def test_keys_without_the_prefix_load(on_ranks, folder_of, tmp_path):
    folder = edited(
        folder_of("gpt2"), tmp_path / "model", lambda ts: {k.removeprefix("transformer."): v for k, v in ts.items()}
    )
    on_ranks(2, assert_as_from_pretrained, folder, "fsdp")


def test_a_rank_reads_only_its_own_slices(on_ranks, folder_of):
    def main(folder):
        counts, original = [], files.File.read_into
        files.File.read_into = lambda self, buffer, offset: (counts.append(len(buffer)), original(self, buffer, offset))
        try:
            sw.load(folder, "fsdp", "float32")
        finally:
            files.File.read_into = original
        return sum(counts)

    folder = folder_of("mixtral", num_local_experts=8)
    total = sum(tensor.nbytes for tensor in load_file(Path(folder, "model.safetensors")).values())
    read = on_ranks(4, main, folder)
    assert sum(read) == total
    assert max(read) < 0.3 * total


def refusal(folder, layout="fsdp", **options):
    with pytest.raises(sw.ShardwrightError) as caught:
        sw.load(folder, layout, **options)
    return str(caught.value)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("damage", ["truncated", "pointer", "missing key", "misshapen", "missing shard", "no weights"])
def test_a_damaged_checkpoint_is_named_on_every_rank(on_ranks, folder_of, tmp_path, damage, broadcast):
    edits = {
        "missing key": lambda ts: {key: value for key, value in ts.items() if key != "model.norm.weight"},
        "misshapen": lambda ts: ts | {"model.norm.weight": torch.ones(5)},
    }
    folder = edited(folder_of(), tmp_path / "model", edits.get(damage, lambda ts: ts))
    file = Path(folder, "model.safetensors")
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-10])
    elif damage == "pointer":
        file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    elif damage in ("missing shard", "no weights"):
        file.unlink()
    if damage == "missing shard":
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "lost.safetensors"}}))
    expected = {
        "truncated": f"{file} is truncated",
        "pointer": f"{file} is a git-lfs pointer",
        "missing key": "missing keys: model.norm.weight",
        "misshapen": "model.norm.weight (stored [5], needed [36])",
        "missing shard": "lost.safetensors is missing",
        "no weights": "--random-init",
    }[damage]
    assert all(expected in message for message in on_ranks(2, refusal, folder, broadcast=broadcast))


@pytest.mark.parametrize("layout", ["ulysses", "ring"])
@pytest.mark.parametrize("family", ["xlm"])
def test_a_sequence_that_cannot_be_split_is_refused_from_the_config_alone(on_ranks, tmp_path, family, layout):
    model = published.model(family)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    for message in on_ranks(2, refusal, str(tmp_path), layout):
        assert message.startswith(f"{family} cannot have its sequence split")
        assert message.endswith("use ddp or fsdp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "fsdp=2"}, "needs 2 ranks, and the job has 1"),
        ({"zero": 1}, "zero is 1"),
        ({"dtype": "int8"}, "use float32 or bfloat16"),
        ({"dtype": "float16"}, "loss scaling"),
        ({"config": {"widht": 3}}, "has no 'widht'"),
    ],
)
def test_bad_options_are_refused(folder_of, options, message):
    assert message in refusal(folder_of(), **options)


def test_code_in_a_models_folder_runs_only_on_request(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in refusal(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_random_weights_depend_on_the_seed_and_not_on_the_layout(on_ranks, tmp_path, family):
    def main(layout, seed):
        torch.manual_seed(seed)
        model = sw.load(str(tmp_path), layout, "float32", random_init=True)
        return {name: whole(p).detach() for name, p in model.named_parameters()}

    tiny.config(family).save_pretrained(tmp_path)
    alone, other = main("fsdp", 1), main("fsdp", 2)
    for name, value in on_ranks(4, main, "fsdp=2,tp=2", 1)[3].items():
        assert torch.equal(value, alone[name]), name
    for name, expected in AutoModelForCausalLM.from_config(tiny.config(family)).named_parameters():
        if expected.ndim == 1:
            assert torch.equal(alone[name], expected), name
        else:
            assert alone[name].std() == pytest.approx(expected.std().item(), rel=0.15), name
            assert not torch.equal(alone[name], other[name])


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2,ulysses=2", "tp=2,pp=2"])
def test_parallelize_keeps_rank_zeros_weights_and_the_mode(on_ranks, layout):
    def main():
        model = tiny.model(seed=dist.get_rank()).train()
        assert sw.parallelize(model, layout) is model
        assert model.training
        assert len({isinstance(p, DTensor) for p in model.parameters()}) == 1
        assert_step(model, tiny.model(seed=0), tiny.padded())
        with pytest.raises(sw.ShardwrightError, match="already laid out"):
            sw.parallelize(model, layout)

    on_ranks(ranks_of(layout), main)


@pytest.mark.thorough
def test_the_real_model_is_equal_with_its_nine_heads_on_two_ranks(on_ranks):
    def main():
        model = sw.load(tiny.SMOL, "ulysses", "float32")
        assert_step(model, oracle.load(tiny.SMOL), tiny.packed(((21, 12),)))

    on_ranks(2, main)


def test_a_model_that_rescales_its_own_weights_is_refused(folder_of):
    with pytest.raises(sw.ShardwrightError, match="changes its own weights"):
        sw.load(folder_of("rwkv"))


def test_the_log_names_a_layer_as_unused_only_if_all_of_it_is(folder_of, tmp_path):
    more = "model.layers.0.self_attn.mask", "model.layers.3.fc.weight", "mtp.fc.weight", "mtp.fc.bias"
    folder = edited(folder_of(), tmp_path / "more", lambda tensors: tensors | {key: torch.ones(2) for key in more})
    with patch.object(loading.log, "info") as info:
        sw.load(folder)
    (line,) = (call.args[0] for call in info.call_args_list if "does not pass" in call.args[0])
    assert "through model.layers.0.self_attn.mask, model.layers.3, mtp.fc:" in line
