import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from shardwright.kernels import loss
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_equal, assert_gradients, assert_step, ranks_of, whole

LAYOUTS = ["ddp=2", "fsdp=2", "ulysses=2", "ring=2", "tp=2", "tpsp=2", "odysseus=2", "pp=2"]


def labelled(places, length=16):
    ids = tiny.ids(len(places), length)
    labels = torch.full_like(ids, -100)
    for row, columns in enumerate(places):
        labels[row, list(columns)] = ids[row, list(columns)]
    return {"input_ids": ids, "labels": labels}


def with_padding(pad):
    """A half of each row is padding, and the real half holds the padding's token too."""
    ids, mask = tiny.ids(2, 16), torch.ones(2, 16, dtype=torch.long)
    mask[0, :9] = mask[1, 7:] = 0
    ids[0, -1] = ids[1, 6] = pad
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}


@pytest.mark.parametrize("layout", ["ulysses=2,ring=2", *reversed(LAYOUTS)])
@pytest.mark.sample(4)
def test_awkward_batches_are_equal(on_ranks, folder_of, layout):
    batches = [
        *(tiny.plain(1, length) for length in (3, 7, 17)),
        tiny.plain(5, 6),
        labelled([(14, 15)]),
        *(labelled([(first,)]) for first in (4, 8, 12)),  # the only label begins a shard
        tiny.packed(((5, 8, 3),)),
        with_padding(0),
        with_padding(2),
    ]
    on_ranks(ranks_of(layout), assert_equal, folder_of(), layout, batches)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 3])
@pytest.mark.parametrize("layout", ["fsdp=2,ring=2", "ddp=2,pp=2", "ddp=3"])
@pytest.mark.sample
def test_rows_with_few_and_many_labels_make_one_mean(on_ranks, folder_of, layout, micro_batch_size):
    batch = labelled([range(1, 1 + count) for count in (1, 3, 9, 15)])
    on_ranks(ranks_of(layout), assert_equal, folder_of(), layout, [batch], micro_batch_size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_with_no_label_warns_and_gives_zero(on_ranks, folder_of, layout):
    def main(folder):
        from unittest import TestCase

        model = sw.load(folder, layout, "float32")
        for batch in (labelled([()]), {"input_ids": tiny.ids(1, 4), "attention_mask": torch.zeros(1, 4)}):
            with TestCase().assertLogs("shardwright", "WARNING"):
                assert sw.forward_backward(model, batch) == 0
            assert sw.clip_grad_norm(model, 1.0) == 0

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize("flavour", ["foreach", "fused"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "fsdp=2,tp=2", "fsdp=2,odysseus=2", "tp=2,pp=2"])
@pytest.mark.sample(5)
def test_three_clipped_and_accumulated_steps_keep_a_tied_model_equal(on_ranks, folder_of, layout, flavour):
    def main(folder):
        model, reference = sw.load(folder, layout, "float32"), oracle.load(folder)
        assert len({isinstance(p, DTensor) for p in model.parameters()}) == 1
        # With so large an epsilon, Adam's step follows the gradient's scale.
        ours, theirs = (torch.optim.AdamW(m.parameters(), 0.3, eps=1.0, **{flavour: True}) for m in (model, reference))
        for step in range(3):
            for part in range(2):
                batch = tiny.plain(2, 9 + step, seed=part)
                sw.forward_backward(model, batch)
                reference(**batch, labels=batch["input_ids"]).loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            assert norm > 0.5
            assert_close(sw.clip_grad_norm(model, 0.5), norm, "norm")
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        for name, parameter in model.named_parameters():
            assert_close(whole(parameter), reference.get_parameter(name), name, tolerance=1e-5)
        return whole(model.lm_head.weight).detach()

    heads = on_ranks(ranks_of(layout), main, folder_of("qwen3"))
    assert all(torch.equal(head, heads[0]) for head in heads)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS[:-1])
@pytest.mark.sample
def test_a_loss_of_the_users_own_over_two_forwards_is_equal(on_ranks, folder_of, layout, checkpoint):
    def objective(logprobs):
        return -torch.nn.functional.logsigmoid(0.1 * (logprobs[0].sum() - logprobs[1:].sum()))

    def main(folder):
        model, batch = sw.load(folder, layout, "float32", grad_checkpoint=checkpoint), tiny.padded()
        (objective(sw.token_logprobs(model, batch)) + objective(sw.token_logprobs(model, batch))).backward()
        assert_gradients(model, oracle.run(oracle.load(folder), batch, objective), factor=2)

    on_ranks(2, main, folder_of("gemma2"))


def test_pp_refuses_to_differentiate_token_logprobs(on_ranks, folder_of):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match="no gradient under pp"):
            sw.token_logprobs(sw.load(folder, "pp"), tiny.plain())

    on_ranks(2, main, folder_of())


def test_local_batches_of_different_sizes_make_one_mean(on_ranks, folder_of):
    def main(folder):
        model, batch = sw.load(folder, "fsdp=2,ulysses=2", "float32"), tiny.padded()
        expected = oracle.run(oracle.load(folder), batch)
        assert sw.data_rank(model) == (dist.get_rank() // 2, 2)
        rows = [slice(0, 1), slice(1, 5)][sw.data_rank(model)[0]]
        mine = {key: value[rows] for key, value in batch.items()}
        assert_close(sw.forward_backward(model, mine, micro_batch_size=2, local=True), expected.loss, "loss")
        assert_gradients(model, expected)
        assert_close(sw.token_logprobs(model, mine, local=True), expected.logprobs[rows], "log-probabilities")

    on_ranks(4, main, folder_of())


def test_disagreement_between_ranks_is_refused_on_all(on_ranks, folder_of):
    def main(folder):
        model, rank = sw.load(folder, "ulysses"), dist.get_rank()
        for local in (False, True):
            with pytest.raises(sw.ShardwrightError, match="different batch"):
                sw.forward_backward(model, tiny.plain(seed=rank), local=local)
        with pytest.raises(sw.ShardwrightError, match="outside the model's 131 tokens"):
            sw.forward_backward(model, {"input_ids": tiny.ids(1, 5) + 1000 * rank})
        with pytest.raises(sw.ShardwrightError, match="must make the same calls"):
            sw.logits(model, tiny.plain()) if rank else sw.clip_grad_norm(model, 1.0)

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (tiny.ids(1, 4), "a batch is a dict"),
        ({"input_ids": [[1, 2], [3]]}, "pad its rows"),
        ({"input_ids": [1, 2]}, "has shape"),
        ({"input_ids": [[1.5, 2]]}, "whole numbers"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, "that of input_ids"),
        ({"input_ids": [[1, 2]], "labels": [[1, -1]]}, "-100 for a label to ignore"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "position_ids instead"),
        ({"input_ids": [[1, 2]], "pixel_values": [1]}, "has pixel_values, and we cannot give gpt2 images"),
        ({"input_ids": [[1, 2]], "token_type_ids": [[0, 0]]}, "'token_type_ids', which would be ignored"),
        ({"input_ids": tiny.ids(1, 1025)}, "gpt2 has 1024 positions"),
    ],
)
def test_a_malformed_batch_is_refused(folder_of, batch, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.forward_backward(sw.load(folder_of("gpt2")), batch)


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2", "tp=2", "pp=2"])
def test_frozen_and_unused_parameters_get_no_gradient(on_ranks, layout):
    def build():
        model = tiny.model("mistral")
        model.model.layers[1].unused = torch.nn.Parameter(torch.tensor(1.0))
        return model

    def main():
        model, reference = sw.parallelize(build(), layout), build()
        for name, parameter in [*model.named_parameters(), *reference.named_parameters()]:
            parameter.requires_grad_(
                not any(part in name for part in ("embed_tokens", "layers.0", "layers.2", "q_proj"))
            )
        assert_step(model, reference, tiny.plain())
        model.model.added = torch.nn.Parameter(torch.ones(1))
        with pytest.raises(sw.ShardwrightError, match=r"added or replaced .*model\.added"):
            sw.forward_backward(model, tiny.plain())

    on_ranks(2, main)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2"])
def test_hooks_on_modules_and_parameters_act_as_on_one_device(on_ranks, folder_of, layout):
    def main(folder):
        model, reference = sw.load(folder, layout, "float32"), oracle.load(folder)
        for one in (model, reference):
            one.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output * 3)
            one.lm_head.register_forward_hook(lambda _, args, output: output.sin())
            one.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad * 2)
        assert_step(model, reference, tiny.plain(1))

    on_ranks(2, main, folder_of("gemma2"))


@pytest.mark.parametrize("layout", ["fsdp=2", "tpsp=2", "pp=2"])
def test_the_models_own_calls_give_one_devices_result_or_name_the_call_to_use(on_ranks, folder_of, tmp_path, layout):
    def main(folder):
        model, reference, batch = sw.load(folder, layout, "float32"), oracle.load(folder), tiny.plain()
        for call in (lambda: model(**batch), lambda: model.model(**batch), lambda: model.save_pretrained(tmp_path)):
            with pytest.raises(sw.ShardwrightError, match=r"sw\.(logits|save)"):
                call()
        if layout != "pp=2":
            with torch.no_grad():
                assert_close(model(**batch).logits, reference(**batch).logits, "logits")
            assert torch.equal(model.generate(**batch, max_new_tokens=6), reference.generate(**batch, max_new_tokens=6))

    on_ranks(2, main, folder_of("mistral"))


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_the_loss_is_exact_over_many_chunks(folder_of, monkeypatch, family):
    monkeypatch.setitem(loss.CHUNK_LIMITS, "cpu", (1, 1))
    assert_equal(folder_of(family), "fsdp", [tiny.plain(2, 150)])


@pytest.mark.parametrize("layout", ["ulysses=2", "ring=2"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.sample
def test_no_tensor_is_length_by_length_or_whole_logits(on_ranks, folder_of, family, layout):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def main(folder):
        model = sw.load(folder, layout, "float32")
        with Largest() as largest:
            sw.forward_backward(model, tiny.packed(((5000, 1144),)))
        return largest.size

    largest = max(on_ranks(2, main, folder_of(family, vocab_size=2000, num_hidden_layers=3)))
    assert largest <= 2**21 < min(5000 * 5000 // 4, 3072 * 2000)


@pytest.mark.parametrize("layout", ["fsdp=1", "ddp=2", "ulysses=2", "tp=2", "pp=2"])
def test_bfloat16_computes_over_float32_weights_and_is_as_close_as_one_process(on_ranks, folder_of, layout):
    def error(grads, exact):
        return math.sqrt(sum(float((grad.double() - exact.grads[name]).square().sum()) for name, grad in grads.items()))

    def main(folder):
        model, batch, seen = sw.load(folder, layout, "bfloat16"), tiny.plain(4, 33), set()
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
        sw.forward_backward(model, batch)
        assert seen == {torch.bfloat16}
        assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32, torch.float32)}
        exact, rough = (oracle.run(oracle.load(folder, dtype), batch) for dtype in (torch.float32, torch.bfloat16))
        ours = {name: whole(p.grad) for name, p in model.named_parameters()}
        assert error(ours, exact) < 2 * error({name: rough.grads[name] for name in ours}, exact)

    main(folder_of()) if layout == "fsdp=1" else on_ranks(2, main, folder_of())
