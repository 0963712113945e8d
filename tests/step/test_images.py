"""A batch with images gives plain transformers' numbers for each row alone, in every layout."""

import copy
from collections import Counter
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.families.vision import interface
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import control
from shardwright.step import shares
from tests.support import generating, oracle, seeing, tiny
from tests.support.equal import assert_close, assert_gradients, ranks_of

# Between them: three-dimensional positions, features after early blocks, a hybrid, images that see themselves,
# per-layer inputs, chunked attention, padded pixels, tiles for each row, and a parameter beside the towers.
KINDS = "Qwen3VL Qwen3_5 Gemma3 Gemma4 Llama4 Mistral3 Idefics3 LlavaNext".split()


def equal_under(folder, kind, layout, train_towers, size=None, **options):
    made = seeing.named(kind)
    model = sw.load(folder, layout, "float32", train_towers=train_towers, **options)
    for _ in range(2):  # the second time, frozen towers' features have been kept
        seeing.assert_step(model, made, *made.mixed(), towers=train_towers, micro_batch_size=size)


@pytest.mark.parametrize("train_towers", [False, True])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "ring", "ulysses", "tp", "tpsp", "odysseus", "pp"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(2)
def test_every_gradient_is_that_of_a_row_at_a_time(on_ranks, seeing_folder, kind, layout, train_towers):
    if kind == "Gemma4" and layout in ("tp", "tpsp", "odysseus", "pp"):
        layout = "ring"  # its layers share keys and values
    on_ranks(2, equal_under, seeing_folder(kind), kind, layout, train_towers, 1 if train_towers else None)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("Gemma3", "ring=2,ulysses=2", {"keep_attention": True}),
        ("Gemma3", "ring=3", {"activation_offload": "disk"}),
        ("Qwen3VL", "pp=4", {"grad_checkpoint": True}),
        ("Qwen3VL", "tpsp=2,pp=2", {}),
        ("Qwen3VLMoe", "fsdp=2,ring=2,ep=2", {"zero": 2}),
        ("Gemma4Unified", "fsdp=2", {}),
        ("MiniMaxM3Sparse", "ring=2", {}),
    ],
)
@pytest.mark.sample(1)
def test_axes_and_memory_options_combine(on_ranks, seeing_folder, kind, layout, options):
    on_ranks(ranks_of(layout), equal_under, seeing_folder(kind), kind, layout, True, **options)


def counted(work):
    """How many images each rank has encoded."""
    with patch.object(interface, "features", wraps=interface.features) as calls:
        work()
    return control.gather("test", calls.call_count)


def test_each_image_is_encoded_once_by_one_rank_and_a_frozen_towers_features_are_kept(on_ranks, seeing_folder):
    def main(folder):
        made, model = seeing.named("Qwen3VL"), sw.load(folder, "ring", "float32")
        assert not any("visual" in name for name in model.state_dict())
        assert counted(lambda: sw.logits(model, tiny.plain())) == [0, 0] and state_of(model).towers._aside is None
        sw.logits(model, made.batch([made.document(2, [4], 2)])[0])  # the probe
        batch, _ = made.batch([made.document(2, [0, 1], 3)], [made.document(2, [0, 2, 3], 1)])
        assert counted(lambda: sw.forward_backward(model, batch)) == [2, 2]
        assert counted(lambda: sw.forward_backward(model, batch)) == [0, 0]
        assert counted(lambda: sw.generate(model, [made.prompt(made.document([1], 2))], n=3, max_new_tokens=2)) == [
            0,
            0,
        ]

    on_ranks(2, main, seeing_folder("Qwen3VL"))


def test_trained_towers_are_sharded_and_follow_the_optimizer(on_ranks, seeing_folder, tmp_path):
    def main(folder):
        made, model = seeing.named("LlavaNext"), sw.load(folder, "fsdp", "float32", train_towers=True)
        weight = model.model.vision_tower.embeddings.patch_embedding.weight
        assert 2 * weight.to_local().numel() == weight.numel()
        reference, (batch, media) = copy.deepcopy(made.model), made.mixed()
        for _ in range(2):
            seeing.assert_step(model, made, batch, media, reference=reference)
            for one in (model, reference):
                torch.optim.SGD(one.parameters(), 0.1).step()
        sw.save(model, tmp_path / "out")
        assert_close(
            oracle.run(oracle.load_whole(tmp_path / "out"), batch, media=media).logits, sw.logits(model, batch), ""
        )
        (optimizer := torch.optim.AdamW(model.parameters())).step()
        sw.save_state(tmp_path / "state", model, optimizer)
        frozen = sw.load(folder, "fsdp", "float32")
        with pytest.raises(sw.ShardwrightError, match="has trained towers"):
            sw.load_state(tmp_path / "state", frozen, torch.optim.AdamW(frozen.parameters()))

    on_ranks(2, main, seeing_folder("LlavaNext"))


@pytest.mark.parametrize("train_towers", [False, True])
def test_a_rank_with_no_image_does_not_hang(on_ranks, seeing_folder, train_towers):
    def main(folder):
        made, model = seeing.named("Qwen3VL"), sw.load(folder, "fsdp", "float32", train_towers=train_towers)
        rows = [[made.document(6)], [made.document(2, [1], 3)]]
        batch, media = made.batch(*rows)
        expected = seeing.assert_step(model, made, batch, media, towers=train_towers)
        mine = made.batch(rows[sw.data_rank(model)[0]])[0]
        for step in (
            lambda: sw.forward_backward(model, mine, local=True),
            lambda: (
                -sw.token_logprobs(model, mine, local=True).sum() / (batch["labels"][:, 1:] >= 0).sum()
            ).backward(),
        ):
            model.zero_grad()
            step()
            assert_gradients(model, expected)

    on_ranks(2, main, seeing_folder("Qwen3VL"))


@pytest.mark.parametrize("kind", ["Qwen3VL", "Gemma3"])
def test_rows_share_a_prefix_only_as_far_as_their_images_are_the_same(on_ranks, seeing_folder, kind):
    def main(folder):
        made, model = seeing.named(kind), sw.load(folder, "ring", "float32", train_towers=True)
        other = {name: x + x.is_floating_point() for name, x in made.images[0].items()}
        ids, images = made.document(9, [0], 10)
        rows = [[([*ids, *answer], own)] for answer, own in (([5, 6], images), ([7, 8], images), ([5, 6], [other]))]
        batch, media = made.batch(*rows)
        start = ids.index(made.model.config.image_token_id)
        tree = shares.divide("test", state_of(model), batch).micro_batches[0].tree
        assert Counter(tree.lengths) == Counter([start, len(ids) - start, 2, 2, len(ids) - start + 2])
        seeing.assert_step(model, made, batch, media)

    on_ranks(2, main, seeing_folder(kind))


@pytest.mark.parametrize("kind", ["Qwen3VL", "Gemma3"])
def test_token_types_may_be_left_out_but_not_be_wrong(seeing_folder, kind):
    made, model = seeing.named(kind), sw.load(seeing_folder(kind), dtype="float32")
    batch, media = made.mixed()
    (name,) = (name for name in batch if "type" in name)
    assert_close(sw.logits(model, batch | {name: None}), made.expected(batch, media).logits, "logits")
    with pytest.raises(sw.ShardwrightError, match="marks other tokens"):
        sw.logits(model, batch | {name: 1 - batch[name]})


@pytest.mark.thorough
def test_a_video_takes_the_same_way(on_ranks, seeing_folder):
    def main(folder):
        made, model = seeing.named("Qwen2VL"), sw.load(folder, "ring", "float32", train_towers=True)
        config, image = made.model.config, made.images[0]
        ids = torch.tensor([[5, *made.tokens[0], 6, config.vision_start_token_id, *[config.video_token_id] * 12, 7, 8]])
        media = image | {"mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id)}
        media["pixel_values_videos"] = torch.cat([image["pixel_values"].flip(0), -image["pixel_values"]])
        media["video_grid_thw"] = image["image_grid_thw"] * torch.tensor([2, 1, 1])
        seeing.assert_step(model, made, {"input_ids": ids} | media, [media])

    on_ranks(2, main, seeing_folder("Qwen2VL"))


def test_mistakes_are_refused_on_all_ranks_and_leave_the_model_usable(on_ranks, seeing_folder, folder_of):
    def main(folder, text_only):
        made, model = seeing.named("Qwen3VL"), sw.load(folder, "fsdp", "float32")
        batch, media = made.mixed()
        fewer = made.batch([made.document(2, [0], 1)])[0]
        rank = float(torch.distributed.get_rank())
        for given, cause in (
            (batch | {name: fewer[name] for name in ("pixel_values", "image_grid_thw")}, "placeholders"),
            (batch | {"pixel_values": batch["pixel_values"][:, :-1]}, "towers alone fail"),
            (batch | {"pixel_values": batch["pixel_values"] + rank}, "different batch"),
            (batch | {"input_features": torch.zeros(1, 2, 3)}, "cannot give qwen3_vl audio"),
        ):
            with pytest.raises(sw.ShardwrightError, match=cause):
                sw.forward_backward(model, given)
        seeing.assert_step(model, made, batch, media, towers=False)
        with pytest.raises(sw.ShardwrightError, match="cannot give llama images"):
            sw.forward_backward(sw.load(text_only), batch)
        with pytest.raises(sw.ShardwrightError, match="no towers to train"):
            sw.load(text_only, train_towers=True)

    on_ranks(2, main, seeing_folder("Qwen3VL"), folder_of())


def test_the_probe_refuses_a_model_that_does_more_with_its_images():
    class Louder(transformers.LlavaForConditionalGeneration):
        def forward(self, input_ids=None, pixel_values=None, **rest):
            output = super().forward(input_ids=input_ids, pixel_values=pixel_values, **rest)
            output.logits = output.logits * (1 if pixel_values is None else 1.01)
            return output

    made = seeing.named("Llava")
    with pytest.raises(sw.ShardwrightError, match="cannot be given images exactly"):
        sw.logits(sw.parallelize(Louder(copy.deepcopy(made.model.config))), made.mixed()[0])


@pytest.mark.parametrize(("layout", "train_towers", "packed"), [("tpsp", True, None), ("fsdp", False, "nf4")])
@pytest.mark.sample(1)
def test_an_adapter_gives_its_numbers_in_peft_and_after_a_merge(
    on_ranks, seeing_folder, tmp_path, layout, train_towers, packed
):
    def main(folder):
        made, (batch, media) = seeing.named("Mistral3"), seeing.named("Mistral3").mixed()
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = sw.load(folder, layout, "float32", adapter=config, train_towers=train_towers, packed=packed)
        assert any("vision" in name and "lora" in name for name in model.state_dict()) == train_towers
        sw.save(model, tmp_path / "adapter")
        sw.save(model, tmp_path / "merged", merge=True)
        logits = sw.logits(model, batch)
        assert_close(oracle.run(oracle.load_whole(tmp_path / "merged"), batch, media=media).logits, logits, "merged")
        assert_close(sw.logits(sw.load(tmp_path / "adapter", "ring", "float32"), batch), logits, "loaded again")
        if not packed:
            reference = peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path / "adapter", is_trainable=True)
            seeing.assert_step(model, made, batch, media, reference=reference)

    on_ranks(2, main, seeing_folder("Mistral3"))


def test_a_teacher_sees_the_images_by_its_own_towers(on_ranks, seeing_folder, tmp_path):
    made = seeing.named("Qwen3VL")
    (teacher := tiny.randomize(copy.deepcopy(made.model), 1)).save_pretrained(tmp_path)
    batch, media = made.mixed()
    p, q = (oracle.run(copy.deepcopy(x), batch, media=media).logits.log_softmax(-1) for x in (teacher, made.model))
    counted = (batch["labels"][:, 1:] >= 0) & (batch["position_ids"][:, 1:] > 0)

    def main(folder):
        models = sw.load(folder, "ring", "float32"), sw.load(tmp_path, "ring", "float32", trainable=False)
        return float(sw.forward_backward(models[0], batch, teacher=models[1]))

    assert_close(
        on_ranks(2, main, seeing_folder("Qwen3VL"))[0], (p.exp() * (p - q)).sum(-1)[:, :-1][counted].mean(), "KL"
    )


def sampled_under(folder, kind, layout):
    made, model = seeing.named(kind), sw.load(folder, layout, "float32")
    documents = seeing.prompts(made)
    with generating.small(4), patch("shardwright.generate.images.WAVE_TOKENS", 25):
        found = sw.generate(model, list(map(made.prompt, documents)), n=2, max_new_tokens=5, temperature=1, stop=[])
    seeing.assert_sampled(made, documents, found)
    return generating.tokens_of(found)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("Qwen3VL", "pp"), ("Qwen3_5", "fsdp"), ("Gemma3", "tp"), ("Gemma4", "ring"), ("Idefics3", "tpsp")],
)
@pytest.mark.sample(1)
def test_samples_are_those_of_plain_transformers_and_of_one_device(on_ranks, seeing_folder, kind, layout):
    assert (
        on_ranks(2, sampled_under, seeing_folder(kind), kind, layout)
        == [sampled_under(seeing_folder(kind), kind, "fsdp")] * 2
    )


def test_the_trainer_takes_a_collators_batches(on_ranks, seeing_folder, tmp_path):
    made = seeing.named("Qwen3VL")
    documents = [made.document(2, [index] * (index != 2), 3 + index, seed=index) for index in range(4)]

    def main(folder):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=1,
            report_to=[],
            remove_unused_columns=False,
            use_cpu=True,
            save_strategy="no",
        )
        model = sw.load(folder, "fsdp", "float32", train_towers=True)
        trainer = sw.Trainer(model, arguments, lambda some: made.batch(*([one] for one in some))[0], documents)
        return trainer.train().training_loss

    # transformers takes the mean of the batches' means for this class.
    expected = sum(made.expected(*made.batch([one])).loss for one in documents) / len(documents)
    assert_close(on_ranks(2, main, seeing_folder("Qwen3VL"))[0], expected, "loss")
