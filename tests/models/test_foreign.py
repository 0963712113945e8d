import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.support import tiny
from tests.support.equal import assert_close, whole


def sharded(model):
    for stack in [module for module in model.modules() if isinstance(module, nn.ModuleList)][::-1]:
        for block in stack:
            fully_shard(block)
    return fully_shard(model)


def emptied(model):
    model.to_empty(device="cpu")
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 7)
    return model


def two_dimensional(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for layer in model.model.layers:
        parallelize_module(layer.self_attn, mesh["tp"], {"q_proj": ColwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def retied(model):
    model.tie_weights()
    return model


WRAPS = {
    "meta": lambda model: model,
    "emptied": emptied,
    "ddp": lambda model: DistributedDataParallel(retied(emptied(model))),
    "fsdp": sharded,
    "fsdp, emptied": lambda model: emptied(sharded(model)),
    "fsdp and tp": two_dimensional,
}


def assert_filled(kind, source, wrap, path=None, **options):
    reference = kind.from_pretrained(source, dtype=torch.float32)
    with torch.device("meta"):
        model = type(reference)(reference.config).eval()
    wrapped = WRAPS[wrap](model)
    sw.load_checkpoint(wrapped, path or source, **options)
    ours, theirs = (dict(m.named_parameters()) | dict(m.named_buffers()) for m in (model, reference))
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(whole(tensor), theirs[name]), name
    inputs = {"input_ids": tiny.ids(1, 6)} | (
        {"decoder_input_ids": tiny.ids(1, 3)} if model.config.is_encoder_decoder else {}
    )
    if wrap != "fsdp and tp":
        with torch.no_grad():
            assert_close(wrapped(**inputs)[0], reference(**inputs)[0], "the output")


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_wrapped_model_is_filled_as_from_pretrained(on_ranks, folder_of, family, wrap, broadcast):
    def main(folder):
        path = "./only-rank-0-has-it" if broadcast and dist.get_rank() else folder
        assert_filled(transformers.AutoModelForCausalLM, folder, wrap, path, broadcast=broadcast)

    on_ranks(4 if "tp" in wrap else 2, main, folder_of(family))


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("GPT2LMHeadModel", tiny.GPT2, {}),
        ("BertModel", "google-bert/bert-base-uncased", {"strict": False, "broadcast": True}),
        ("T5ForConditionalGeneration", "google-t5/t5-small", {}),
    ],
)
@pytest.mark.thorough
def test_real_checkpoints_with_old_names_and_prefixes_fill_an_fsdp_model(on_ranks, kind, name, options):
    on_ranks(2, lambda: assert_filled(getattr(transformers, kind), name, "fsdp", **options))


@pytest.mark.parametrize("form", ["zip", "legacy", "sharded"])
def test_a_tied_bloom_loads_from_a_bin_and_a_truncated_one_is_named(on_ranks, tmp_path, form):
    made = tiny.model("bloom")
    made.config.save_pretrained(tmp_path)
    state = {
        key: value.T.contiguous().T if "dense.weight" in key else value for key, value in made.state_dict().items()
    }
    files = {
        key: f"part-{index % 2}.bin" if form == "sharded" else "pytorch_model.bin" for index, key in enumerate(state)
    }
    for file in set(files.values()):
        torch.save(
            {k: v for k, v in state.items() if files[k] == file},
            tmp_path / file,
            _use_new_zipfile_serialization=form != "legacy",
        )
    if form == "sharded":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    on_ranks(2, assert_filled, transformers.AutoModelForCausalLM, tmp_path, "fsdp")

    def refused():
        with pytest.raises(sw.ShardwrightError, match=f"{file} is (truncated|damaged)"):
            sw.load_checkpoint(tiny.model("bloom"), tmp_path)

    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-3000])
    on_ranks(2, refused)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "model.bin")
    with pytest.raises(sw.ShardwrightError, match="never allowed to run code"):
        sw.load_checkpoint(nn.Linear(1, 1), tmp_path / "model.bin")
    assert not (tmp_path / "ran").exists()


def test_strict_names_each_kind_of_bad_key_and_otherwise_the_rest_loads(on_ranks, tmp_path):
    save_file(
        {"0.weight": torch.ones(3, 2).bfloat16(), "0.bias": torch.ones(4), "spare": torch.ones(1)},
        tmp_path / "x.safetensors",
    )

    def main():
        with torch.device("meta"):
            model = fully_shard(nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3, bias=False)))
        with pytest.raises(
            sw.ShardwrightError, match=r"missing keys: 1.weight; misshapen keys: 0.bias .*unexpected keys: spare"
        ):
            sw.load_checkpoint(model, tmp_path / "x.safetensors", broadcast=True)
        loaded = sw.load_checkpoint(model, tmp_path / "x.safetensors", strict=False)
        assert (loaded.missing_keys, loaded.misshapen_keys, loaded.unexpected_keys) == (
            ["1.weight"],
            ["0.bias"],
            ["spare"],
        )
        assert torch.equal(whole(model[0].weight), torch.ones(3, 2))
        assert torch.equal(whole(model[1].weight), torch.ones(3))

    on_ranks(2, main)


def test_a_model_under_fully_shard_is_saved_as_its_own_class(on_ranks, folder_of, tmp_path):
    def main(folder):
        sw.save(sharded(transformers.AutoModelForCausalLM.from_pretrained(folder)), tmp_path)

    on_ranks(2, main, folder_of())
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_one_float32_tensor_in_a_bfloat16_file_is_broadcast(on_ranks, tmp_path):
    state = {"weight": torch.randn(3, 3).bfloat16(), "bias": torch.randn(3)}
    save_file(state, tmp_path / "model.safetensors")

    def main():
        sw.load_checkpoint(model := nn.Linear(3, 3), tmp_path, broadcast=True)
        assert all(torch.equal(value, state[key].float()) for key, value in model.state_dict().items())

    on_ranks(2, main)
