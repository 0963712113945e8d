"""Every axis and every offload on the accelerator, against plain transformers on the CPU."""

from unittest.mock import patch

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.parallel.activation import tiling
from shardwright.runtime.comm import job
from tests.support import adapters, modules, oracle, published, quantized, tiny
from tests.support.equal import assert_close, assert_equal, assert_gradients, assert_step, ranks_of, whole

OFFLOADS = {
    "weights": {"cpu_offload": True},
    "activations": {"activation_offload": "cpu"},
    "attention": {"activation_offload": "cpu", "keep_attention": True},
    "disk": {"activation_offload": "disk", "keep_attention": True},
}


@pytest.mark.parametrize("axis", RANK_AXES)
@pytest.mark.sample(2)
def test_every_axis_is_equal(on_accelerator, folder_of, axis):
    on_accelerator(2, assert_equal, folder_of(), axis)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma2", "ring=2"),
        ("gpt_oss", "ulysses=2"),
        ("mixtral", "tpsp=2"),
        ("gpt2", "tp=2"),
        ("qwen3_moe", "ep=2"),
        ("mamba", "ring=2"),
        ("bloom", "pp=2"),
        *(
            pytest.param(family, layout, marks=pytest.mark.thorough)
            for family, layout in [
                ("llama", "pp=4"),  # it is tied, and the middle stages hold neither end
                ("llama", "ddp=2,fsdp=2"),
                ("llama", "fsdp=2,odysseus=2"),
                ("mistral", "ring=2,pp=2"),
                ("mistral", "ulysses=2,tpsp=2"),
            ]
        ),
    ],
)
@pytest.mark.sample(2)
def test_other_families_and_pairs_of_axes_are_equal(on_accelerator, folder_of, family, layout):
    folder = folder_of(family, num_hidden_layers=4) if layout == "pp=4" else folder_of(family)
    on_accelerator(ranks_of(layout), assert_equal, folder, layout, grad_checkpoint=True)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen4_moe_text", "ring=2,ep=2"), ("nemotron_h", "tpsp=2"), ("llama4_text", "ulysses=2"), ("bloom", "ring=2")],
)
@pytest.mark.sample(1)
def test_hybrids_are_equal_with_the_sequence_split(on_accelerator, family, layout):
    on_accelerator(2, published.assert_equal, family, layout, grad_checkpoint=True)


@pytest.mark.parametrize("layout", ["ring=2", "ddp=2", "pp=2"])
@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.sample(1)
def test_every_offload_is_equal_over_steps_and_micro_batches(on_accelerator, folder_of, offload, layout):
    def main(folder):
        model, reference = sw.load(folder, layout, "float32", **OFFLOADS[offload]), oracle.load(folder)
        optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, reference)]
        for batch in tiny.batches():
            assert_step(model, reference, batch, micro_batch_size=2)
            sw.logits(model, batch)  # its uploads are still on their way when the optimizer writes
            for optimizer in optimizers:
                optimizer.step()
        assert model.device == job.join().device
        return {whole(p).device.type if offload != "weights" else p.device.type for p in model.parameters()}

    devices = on_accelerator(2, main, folder_of())[0]
    assert (devices == {"cpu"}) == (offload == "weights")


@pytest.mark.parametrize(("place", "layout"), [("cpu", "ring=2"), ("disk", "fsdp=2"), ("cpu", "tpsp=2")])
def test_long_blocks_are_equal_under_offload(on_accelerator, folder_of, place, layout):
    def main(folder):
        with patch.object(tiling, "ACCELERATOR_TILE_LIMITS", (1, 4)):
            assert_equal(folder, layout, [tiny.packed()], 1, activation_offload=place)

    on_accelerator(2, main, folder_of())


def test_with_cpu_offload_the_optimizer_runs_on_pinned_host_memory(on_accelerator, folder_of):
    def main(folder):
        model = sw.load(folder, dtype="bfloat16", cpu_offload=True)
        sw.forward_backward(model, tiny.plain())
        sw.clip_grad_norm(model, 0.1)
        torch.optim.AdamW(model.parameters(), fused=True).step()
        return all(x._local_tensor.is_pinned() for p in model.parameters() for x in (p, p.grad))

    assert on_accelerator(2, main, folder_of()) == [True, True]


@pytest.mark.parametrize(
    ("offload", "budget"), [("cpu", None), ("disk", None), ("auto", {"device": 60000, "cpu": 45000})]
)
def test_an_offloaded_model_takes_inputs_on_its_own_device_and_generates(on_accelerator, folder_of, offload, budget):
    def main(folder):
        ids, plain = tiny.ids(1, 9), oracle.load(folder)
        with sw.offloaded():
            foreign = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=offload, max_memory=budget)
        for model in (sw.load(folder, "tp", "float32", offload=offload, max_memory=budget), foreign):
            assert isinstance(model, transformers.LlamaForCausalLM)
            assert model.device == job.join().device
            assert_close(model(ids.to(model.device)).logits, plain(ids).logits, "logits")
            options = {"max_new_tokens": 4, "do_sample": False}
            assert model.generate(ids.to(model.device), **options).tolist() == plain.generate(ids, **options).tolist()

    on_accelerator(2, main, folder_of())


@pytest.mark.parametrize(
    ("family", "options", "kernel"),
    [
        ("mistral", {"head_dim": 12}, "flash attention"),
        ("llama", {"head_dim": 264}, "memory-efficient attention"),
        ("gemma2", {}, "FlexAttention"),
    ],
)
@pytest.mark.sample(1)
def test_bfloat16_runs_on_a_fused_kernel_within_its_own_noise(on_accelerator, folder_of, family, options, kernel):
    folder = folder_of(family, **options)
    report = on_accelerator(2, sw.check, folder, "ring", mode="correctness", length=40, dtype="bfloat16")[0]
    assert report.passed
    assert {line.split(": ")[1] for line in report.kernels} == {kernel}


def test_dropout_is_repeated_by_checkpointing(on_accelerator, folder_of):
    def main(folder):
        grads = []
        for options in ({}, {"activation_offload": "cpu"}):
            model = sw.load(folder, "ring", "bfloat16", **options).train()
            torch.manual_seed(0)
            sw.forward_backward(model, tiny.packed())
            grads.append(whole(model.transformer.h[0].attn.c_attn.weight.grad).cpu())
        assert_close(*grads, "the gradient", tolerance=2e-2)  # a GPU's kernels sum in no fixed order
        model.zero_grad()
        sw.forward_backward(model, tiny.packed())
        assert (whole(model.transformer.h[0].attn.c_attn.weight.grad).cpu() - grads[0]).norm() > 0.2 * grads[0].norm()

    on_accelerator(2, main, folder_of("gpt2", attn_pdrop=0.3, resid_pdrop=0.3))


def test_a_model_in_memory_is_laid_out_and_its_own_loss_is_differentiated(on_accelerator, folder_of):
    def main(folder):
        model, batch = sw.parallelize(oracle.load(folder), "ulysses"), tiny.padded()
        sw.token_logprobs(model, batch).exp().sum().backward()
        assert_gradients(model, oracle.run(oracle.load(folder), batch, lambda logprobs: logprobs.exp().sum()))

    on_accelerator(2, main, folder_of())


def test_a_checkpoint_fills_a_model_that_fully_shard_has_wrapped(on_accelerator, folder_of):
    def main(folder):
        from torch.distributed.fsdp import fully_shard

        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        for module in (*model.model.layers, model):
            fully_shard(module)
        sw.load_checkpoint(model, folder)
        ids = tiny.ids(2, 9)
        model(ids.to(job.join().device), labels=ids.to(job.join().device)).loss.backward()
        assert_gradients(model, oracle.run(oracle.load(folder), {"input_ids": ids}))

    on_accelerator(2, main, folder_of("mistral"))


def test_a_sharding_map_is_equal(on_accelerator):
    def main():
        found = {
            "layers.*.up.weight": ["Shard(0)"],
            "layers.*.up.bias": ["Shard(0)"],
            "layers.*.down.weight": ["Shard(1)"],
        }
        return sw.check(modules.Stack(), sharding_map=found, mesh=2, inputs=torch.ones(3, 6).cumsum(1), bench_iters=1)

    assert on_accelerator(2, main)[0].passed


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [("llama", "tp=2", {"grad_checkpoint": True}), ("qwen3_moe", "ep=2", {"cpu_offload": True})],
)
@pytest.mark.sample(1)
def test_qlora_packs_and_decodes_on_the_device(on_accelerator, folder_of, tmp_path, family, layout, options):
    """The base is rounded by us on the CPU, which tests/models/test_packed.py holds to bitsandbytes."""
    sw.save(sw.load(folder_of(family), dtype="float32", packed="nf4"), tmp_path / "rounded")
    adapters.make(oracle.load(folder_of(family)), tmp_path / "start", target_modules=["q_proj", "o_proj"])
    arguments = folder_of(family), tmp_path / "rounded", tmp_path / "start", layout, "nf4", tmp_path
    on_accelerator(2, adapters.assert_packed_equal, *arguments, **options)


def test_a_quantized_model_with_a_tower_is_equal_and_saves(on_accelerator, tmp_path):
    def main(folder, plain):
        model = sw.load(folder, "fsdp", "float32")
        assert_step(model, oracle.without_towers(oracle.load(plain)), tiny.packed())
        sw.save(model, tmp_path / "out")

    published.model("Mistral3ForConditionalGeneration").save_pretrained(tmp_path / "source")
    folder, plain = quantized.store(tmp_path / "source", tmp_path, *quantized.FORMATS["block fp8"])
    on_accelerator(2, main, folder, plain)
    torch.testing.assert_close(oracle.load_whole(tmp_path / "out").state_dict(), oracle.load(plain).state_dict())
