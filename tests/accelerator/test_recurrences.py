"""How a fast recurrence is tried and called, with a stand-in for fla; and mixers that the tensor axis replicates."""

from unittest.mock import patch

import pytest
import torch

import shardwright as sw
from shardwright.families.mixers import recurrence
from shardwright.jobs.check import reference
from shardwright.kernels import installed
from shardwright.runtime.comm import collectives, mappings
from shardwright.runtime.logs import log
from tests.support import published, tiny
from tests.support.equal import assert_step

pytestmark = pytest.mark.simulated


def stepped_with(change):
    """Two steps of a Qwen3.5 whose kernel passes its output through `change`. Returns its calls, and the warnings."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    own, calls, said = modeling_qwen3_5.torch_chunk_gated_delta_rule, [], []

    def kernel(q, k, v, g, beta, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        if q.is_cpu:
            return own(q, k, v, g, beta, **options)
        calls.append(cu_seqlens_cpu)
        pieces = zip(*(x.split(cu_seqlens_cpu.diff().tolist(), 1) for x in (q, k, v, g, beta)), strict=True)
        return change(torch.cat([own(*piece, **options)[0] for piece in pieces], 1)), None

    model, stock = sw.parallelize(published.model("qwen3_5_text"), "fsdp"), published.model("qwen3_5_text")
    log.addFilter(listen := lambda record: said.append(record.getMessage()))
    with (
        patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel),
        patch.object(installed, "has", lambda name: name == "fla"),
        patch.object(recurrence, "TUNING_LENGTH", 200),
    ):
        assert_step(model, stock, tiny.packed())
    log.removeFilter(listen)
    return [(id(x), int(x[-1])) for x in calls], said


def test_a_kernel_is_tried_at_length_and_then_gets_one_tensor_of_offsets_for_all_layers(on_accelerator):
    ((_, tried), *layers), said = on_accelerator(2, stepped_with, lambda out: out)[0]
    assert tried > 200 and not said
    assert len(layers) > 1 and len(set(layers)) == 1


def raises_backward(out):
    def refuse(_):
        raise RuntimeError("Triton >= 3.4.0 and < 3.7.1 on Hopper GPUs produces incorrect results")

    out.register_hook(refuse)
    return out


@pytest.mark.parametrize(
    ("fault", "cause"), [(raises_backward, "on Hopper"), (lambda out: mappings.scale_gradient(out, 1.2), "off by")]
)
def test_a_kernel_whose_backward_fails_is_not_used(on_accelerator, fault, cause):
    calls, (said,) = on_accelerator(2, stepped_with, fault)[0]
    assert len(calls) == 1
    assert "fla's kernel failed its self-test" in said and cause in said


def test_the_reference_of_a_check_calls_no_kernel():
    from transformers.integrations import hub_kernels

    model, plain = published.model("qwen3_5_text"), []
    model.register_forward_pre_hook(lambda *_: plain.append(hub_kernels.is_torchdynamo_exporting()))
    for kernels in (False, True):
        reference.run(model, reference.Rows.of(tiny.plain()), torch.device("cpu"), kernels=kernels)
    assert plain == [True, False]


def test_copies_of_a_mixer_that_adds_atomically_stay_the_same(on_accelerator):
    def atomically(_, __, out):
        """The same values, by a way whose backward is a sum of atomic additions."""
        copies = out.index_select(1, torch.arange(out.shape[1], device=out.device).repeat(5)).unflatten(1, (5, -1))
        return (copies * torch.tensor([0.11, 0.13, 0.17, 0.29, 0.3], device=out.device)[:, None, None]).sum(1)

    def differing():
        model = sw.parallelize(published.model("nemotron_h"), "tp", "float32")
        mixers = [module for module in model.modules() if hasattr(module, "A_log")]
        mixers[-1].out_proj.register_forward_hook(atomically)
        sw.forward_backward(model, tiny.packed())
        grads = (p.grad.to_local() for p in mixers[-1].parameters())
        return [not torch.equal(*collectives.all_gather(grad, collectives.everyone())) for grad in grads]

    def main():
        with patch("shardwright.parallel.tensor.split._replicates_a_mixer", lambda _: False):
            unreduced = differing()
        return unreduced, differing()

    unreduced, reduced = on_accelerator(2, main)[0]
    assert any(unreduced) and not any(reduced)
