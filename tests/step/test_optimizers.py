import pytest
import torch

import shardwright as sw
from tests.support import optimizers, oracle, tiny
from tests.support.equal import assert_close, whole

# Muon orthogonalizes in bfloat16, so a last digit of the gradient can move a value by 2 ** -8. The 8-bit codes are
# some 3% apart, and which values share a scale depends on the shard.
TOLERANCES = {"muon": 0.03, "adamw8bit": 0.05}


@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.parametrize(
    ("family", "layout", "other"), [("llama", "fsdp", "tp"), ("llama", "pp", "ddp"), ("qwen3_moe", "ep=2", "tpsp")]
)
@pytest.mark.sample
def test_steps_equal_the_librarys_and_resume_on_another_layout(
    on_ranks, folder_of, tmp_path, name, family, layout, other
):
    folder = folder_of(family, **optimizers.SIZES)
    on_ranks(2, optimizers.assert_equal, folder, name, layout, other, tmp_path, TOLERANCES[name])


def test_muon_differs_between_layouts_only_as_torchs_own_does_when_a_batchs_rows_are_reordered(on_ranks, folder_of):
    """Any other order of a gradient's sums flips some bfloat16 digits, and the orthogonalization spreads that."""

    def main(folder):
        start, batches = oracle.load(folder).state_dict(), [tiny.ids(6, 40, step) for step in range(5)]

        def theirs(order):
            model = oracle.load(folder)
            both = optimizers.of_libraries(model, "muon")[0]
            for ids in batches:
                model(ids[order], labels=ids[order]).loss.backward()
                for optimizer in both:
                    optimizer.step()
                model.zero_grad()
            return model.state_dict()

        def ours(layout):
            model = sw.load(folder, layout, "float32")
            optimizer = sw.make_optimizer(model, "muon", lr=optimizers.LR, weight_decay=optimizers.DECAY)
            for ids in batches:
                sw.forward_backward(model, {"input_ids": ids})
                optimizer.step()
                optimizer.zero_grad()
            return {name: whole(p).detach() for name, p in model.named_parameters()}

        def worst(a, b):
            return max(float((a[k] - b[k]).norm() / (b[k] - start[k]).norm()) for k in a if k.endswith("proj.weight"))

        return worst(ours("fsdp"), ours("tp")), worst(theirs([0, 1, 2, 3, 4, 5]), theirs([5, 4, 3, 2, 1, 0]))

    between_layouts, of_torch = on_ranks(2, main, folder_of(**optimizers.SIZES))[0]
    assert between_layouts < 1.5 * of_torch


@pytest.mark.parametrize("name", TOLERANCES)
def test_a_group_that_is_added_gets_adamw_and_leaves_the_others_alone(folder_of, name):
    weights = []
    for adds in (False, True):
        model, head = sw.load(folder_of(**optimizers.SIZES), dtype="float32"), torch.nn.Parameter(torch.zeros(4))
        optimizer, head.grad = sw.make_optimizer(model, name, lr=1e-4), torch.ones(4)
        if adds:
            optimizer.add_param_group({"params": [head], "lr": 0.01})
        sw.forward_backward(model, tiny.plain())
        optimizer.step()
        weights.append(torch.cat([p.flatten() for p in model.parameters()]))
    assert torch.equal(*weights)
    assert head.tolist() == pytest.approx([-0.01] * 4)


def test_the_moments_take_a_quarter_of_the_bytes(folder_of):
    model = sw.load(folder_of(**optimizers.SIZES), dtype="float32")
    optimizer, weight = sw.make_optimizer(model, "adamw8bit", lr=1e-3), model.model.layers[0].mlp.up_proj.weight
    sw.forward_backward(model, tiny.plain())
    optimizer.step()
    assert sum(getattr(value, "nbytes", 0) for value in optimizer.state[weight].values()) < 0.26 * 2 * weight.nbytes


def others():
    import bitsandbytes
    import transformers

    kinds = [
        kind for kind in vars(torch.optim).values() if isinstance(kind, type) and kind is not torch.optim.Optimizer
    ]
    return [*kinds, bitsandbytes.optim.AdamW8bit, transformers.Adafactor]


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_any_other_optimizer_is_right_or_is_refused(on_ranks, folder_of, layout):
    def main(folder):
        model, reference, refused = sw.load(folder, layout, "float32"), oracle.load(folder), []
        ours, theirs = (
            [p for k, p in one.named_parameters() if "mlp" in k and p.ndim == 2] for one in (model, reference)
        )
        sw.forward_backward(model, tiny.plain(6, 40))
        oracle.run(reference, tiny.plain(6, 40))
        for kind in others():
            before = [(whole(a).detach().clone(), b.detach().clone()) for a, b in zip(ours, theirs, strict=True)]
            try:
                kind(ours).step()
            except sw.ShardwrightError as error:
                assert "sw.make_optimizer" in str(error)
                refused.append(kind.__name__)
                continue
            kind(theirs).step()
            for a, b, (a_was, b_was) in zip(ours, theirs, before, strict=True):
                assert_close(whole(a) - a_was, b - b_was, kind.__name__, tolerance=0.03)
        return refused

    assert on_ranks(2, main, folder_of())[0] == ["Adafactor", "LBFGS", "Rprop", "SparseAdam", "AdamW8bit", "Adafactor"]
