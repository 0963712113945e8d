"""The saved model is the one that was trained, and what was not trained is the source's."""

import peft
import pytest
import torch
import transformers

import shardwright as sw
from tests.support import oracle, saved, tiny, trainer
from tests.support.options import export
from tests.support.saved import kept, tensors_in


def run(folder, out, dtype=None, **options):
    options = {"length": 16, "steps": 2, "learning_rate": 1e-5, "save_every": 2} | options
    return sw.train(folder, "random", out=out, dtype=dtype, **options)


def exported(path, out, dtype=None, merge=False):
    export(path, out, dtype=dtype, merge=merge)
    return tensors_in(out)


def weights_file(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def _float32_by_default(monkeypatch):
    monkeypatch.setattr("shardwright.runtime.devices.fast_dtype", lambda _: torch.float32)


def test_a_small_update_is_kept_with_the_same_bytes_under_any_layout(on_ranks, tmp_path):
    start = tensors_in(folder := saved.source(tmp_path / "source"))
    saved.nudge_and_save(folder, "fsdp", tmp_path / "one", "bfloat16")
    trained = {key: value.float() * (1 + 2**-14) for key, value in start.items()}
    assert kept(start, trained, {key: value.bfloat16() for key, value in trained.items()}) == 0
    assert kept(start, trained, tensors_in(tmp_path / "one")) == pytest.approx(1, abs=0.2)
    for layout in ("fsdp", "tp", "pp"):
        on_ranks(2, saved.nudge_and_save, folder, layout, tmp_path / layout, "bfloat16")
        assert weights_file(tmp_path / layout) == weights_file(tmp_path / "one")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"lora": 4, "merge": True, "learning_rate": 1e-4}], ids=["whole", "merged"])
@pytest.mark.sample
def test_a_run_and_its_exports_keep_the_update_in_the_sources_type(tmp_path, dtype, options):
    start = tensors_in(folder := saved.source(tmp_path / "source", dtype))
    run(folder, tmp_path / "run", **options)
    checkpoint, merge, found = tmp_path / "run/checkpoint-2", bool(options), tensors_in(tmp_path / "run")
    trained = exported(checkpoint, tmp_path / "exact", "float32", merge)
    assert {value.dtype for value in found.values()} == {dtype}
    assert kept(start, trained, found) == pytest.approx(1, abs=0.08)
    exported(checkpoint, tmp_path / "again", None, merge)
    assert weights_file(tmp_path / "again") == weights_file(tmp_path / "run")
    if merge:
        exported(checkpoint, tmp_path / "adapter")
        exported(tmp_path / "adapter", tmp_path / "merged", None, merge=True)
        assert weights_file(tmp_path / "merged") == weights_file(tmp_path / "run")
    narrowed = exported(tmp_path / "exact", tmp_path / "narrowed", str(dtype).removeprefix("torch."))
    assert kept(start, trained, narrowed) == pytest.approx(1, abs=0.08)


def test_a_run_in_bfloat16_saves_the_weights_that_its_forward_saw(tmp_path):
    run(saved.source(tmp_path / "source"), tmp_path / "run", "bfloat16", learning_rate=1e-3)
    trained, found = (
        exported(tmp_path / "run/checkpoint-2", tmp_path / "exact", "float32"),
        tensors_in(tmp_path / "run"),
    )
    assert all(torch.equal(value.bfloat16(), found[key]) for key, value in trained.items())
    exported(tmp_path / "run/checkpoint-2", tmp_path / "again")
    assert weights_file(tmp_path / "again") == weights_file(tmp_path / "run")


def test_trainer_keeps_the_update(tmp_path):
    start = tensors_in(folder := saved.source(tmp_path / "source"))
    options = {"learning_rate": 1e-5, "eval_strategy": "no", "save_strategy": "no", "max_steps": 3}
    done = trainer.script(sw.Trainer, sw.load(folder), tmp_path / "out", **options)[2]
    done.save_model()
    assert kept(start, done.model.state_dict(), tensors_in(tmp_path / "out")) == pytest.approx(1, abs=0.08)


def test_a_layer_that_is_saved_with_an_adapter_keeps_its_update_on_a_bfloat16_base(tmp_path):
    start = tensors_in(folder := saved.source(tmp_path / "source", family="mistral", vocab_size=2048))
    model = sw.load(folder, adapter=peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    head = model.base_model.model.lm_head.modules_to_save["default"].weight
    head.data *= 1 + 2**-14
    sw.save(model, tmp_path / "out")
    opened = peft.PeftModel.from_pretrained(oracle.load(folder, torch.bfloat16), tmp_path / "out").merge_and_unload()
    found = {"lm_head.weight": opened.lm_head.weight.detach()}
    assert kept(start, {"lm_head.weight": head.detach()}, found) == pytest.approx(1, abs=0.2)


def test_untrained_weights_are_rounded_to_the_nearest_when_a_narrower_type_is_asked_for(folder_of, tmp_path):
    sw.save(sw.load(folder_of()), tmp_path, "bfloat16")
    assert all(torch.equal(x.bfloat16(), tensors_in(tmp_path)[key]) for key, x in tensors_in(folder_of()).items())


@pytest.mark.parametrize("way", ["load", "parallelize"])
def test_frozen_float32_weights_stay_bit_for_bit_through_a_merge_in_bfloat16(folder_of, tmp_path, way):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    if way == "load":
        model = sw.load(folder_of(), dtype="bfloat16", adapter=lora)
    else:
        model = sw.parallelize(peft.get_peft_model(oracle.load(folder_of()), lora), dtype="bfloat16")
    sw.save(model, tmp_path, merge=True)
    assert all(torch.equal(x, tensors_in(tmp_path)[key]) for key, x in tensors_in(folder_of()).items())


@pytest.mark.parametrize("family", ["minimax_m2", "glm4_moe"])  # transformers keeps only the second's in float32
def test_a_routers_float32_bias_survives_a_run_in_bfloat16_and_its_export(tmp_path, family):
    sizes = {"num_key_value_heads": 5, "head_dim": 8, "intermediate_size": 24, "num_experts_per_tok": 2}
    sizes |= {"num_local_experts": 8} if family == "minimax_m2" else {"n_routed_experts": 8, "moe_intermediate_size": 8}
    model = tiny.model(family, **sizes).bfloat16()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if "correction_bias" in name:
            tensor.data = 7 + 0.1 * torch.rand(tensor.shape)
    model.save_pretrained(folder := tmp_path / "source")
    biases = {key: x for key, x in tensors_in(folder).items() if "correction_bias" in key}
    run(folder, tmp_path / "run", "bfloat16")
    for found in (tensors_in(tmp_path / "run"), exported(tmp_path / "run/checkpoint-2", tmp_path / "export")):
        assert biases and all(torch.equal(x, found[key]) for key, x in biases.items())
    ours, theirs = sw.load(folder, dtype="bfloat16"), oracle.load(folder, torch.bfloat16)
    assert all(x.dtype == theirs.get_buffer(name).dtype for name, x in ours.named_buffers() if "bias" in name)


def test_the_routers_switch_is_not_saved_so_the_model_generates_in_batches(folder_of, tmp_path):
    run(folder_of("mixtral", output_router_logits=False), tmp_path, set=["output_router_logits=true"])
    batch = {key: tiny.padded()[key][[0, 2]] for key in ("input_ids", "attention_mask")}
    assert oracle.load(tmp_path).generate(**batch, min_new_tokens=2, max_new_tokens=2).shape == (2, 21)
    assert not transformers.AutoConfig.from_pretrained(tmp_path).output_router_logits


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("LlamaForTokenClassification", "and we would make a LlamaForCausalLM"), ("LlamaModel", "which has no head")],
)
def test_no_checkpoint_changes_its_class(tmp_path, kind, cause):
    getattr(transformers, kind)(tiny.config()).save_pretrained(folder := tmp_path / "model")
    for job in (
        sw.load,
        lambda x: sw.quantize(x, method="rtn", out=tmp_path / "out"),
        lambda x: run(x, tmp_path / "out"),
    ):
        with pytest.raises(sw.ShardwrightError, match=f"is a {kind}, {cause}"):
            job(folder)
