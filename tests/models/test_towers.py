import json

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

import shardwright as sw
from shardwright.families.spec import ModelSpec
from tests.jobs.train.test_runs import run
from tests.support import cli, oracle, published, tiny
from tests.support.equal import assert_close, assert_step
from tests.support.options import export

QWEN, MISTRAL = "Qwen3_5ForConditionalGeneration", "Mistral3ForConditionalGeneration"
DRAFT = {"mtp.fc.weight": torch.randn(7, 5).half(), "mtp.steps": torch.arange(3)}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    made = {}

    def make(kind):
        if kind not in made:
            published.model(kind).save_pretrained(folder := made.setdefault(kind, tmp_path_factory.mktemp(kind)))
            save_file(tensors_of(folder) | DRAFT, folder / "model.safetensors", {"format": "pt"})
            (folder / "preprocessor_config.json").write_text('{"size": 7}')
        return made[kind]

    return make


def tensors_of(folder):
    return {key: x.clone() for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def assert_as_published(source, out, quantized=False):
    before, after = tensors_of(source), tensors_of(out)
    carried = [key for key in before if not any(part in key for part in ("language_model", "lm_head"))]
    assert len(carried) > 10 and (quantized or before.keys() == after.keys())
    assert all(after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]) for key in carried)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 7}'
    model, report = oracle.load(out, output_loading_info=True)
    assert type(model) is type(oracle.load(source)) and model.config.vision_config
    assert not report["missing_keys"] and set(report["unexpected_keys"]) <= set(DRAFT)
    return model


@pytest.mark.parametrize(("kind", "layout"), [(QWEN, "ulysses=2"), (MISTRAL, "pp=2"), (MISTRAL, "tpsp=2")])
def test_the_text_is_trained_and_all_else_is_carried(on_ranks, stored, tmp_path, kind, layout):
    def main(folder):
        model = sw.load(folder, layout, "float32")
        assert type(model).__name__ == kind and ModelSpec.of(model).towers
        assert all("language_model" in name or "lm_head" in name for name in model.state_dict())
        assert_step(model, oracle.without_towers(oracle.load(folder)), tiny.packed())
        sw.save(model, tmp_path)

    on_ranks(2, main, stored(kind))
    assert_as_published(stored(kind), tmp_path)


def test_they_come_through_checkpoints_export_merges_and_quantize(stored, tmp_path):
    source, batch = stored(MISTRAL), tiny.plain()
    run(source, tmp_path / "full", steps=1, save_every=1)
    export(tmp_path / "full/checkpoint-1", tmp_path / "exported")
    assert torch.equal(*(assert_as_published(source, tmp_path / name)(**batch).logits for name in ("full", "exported")))

    run(source, tmp_path / "adapter", steps=2, lora=2, save_every=2)
    export(tmp_path / "adapter/checkpoint-2", tmp_path / "merged", merge=True)
    adapted = peft.PeftModel.from_pretrained(oracle.load(source), tmp_path / "adapter")
    assert not any("lora" in name for name, _ in adapted.named_parameters() if "vision" in name)
    assert not torch.allclose(adapted(**batch).logits, oracle.load(source)(**batch).logits, atol=1e-3)
    assert_close(assert_as_published(source, tmp_path / "merged")(**batch).logits, adapted(**batch).logits, "logits")

    sw.quantize(source, out=tmp_path / "small", method="rtn", scheme="W8A16")
    small = assert_as_published(source, tmp_path / "small", quantized=True)
    assert 0 < oracle.divergence(oracle.load(source), small, batch["input_ids"]) < 1e-3
    assert "mtp.fc" in json.loads((tmp_path / "small/config.json").read_text())["quantization_config"]["ignore"]
    assert sw.check(source, mode="correctness", length=16).passed


def test_the_models_own_calls_refuse_images_and_a_processors_text_is_taken(stored):
    model, batch = sw.load(stored(MISTRAL), dtype="float32"), tiny.plain()
    for call in (lambda model, batch: model(**batch), lambda model, batch: model.generate(**batch)):
        with pytest.raises(sw.ShardwrightError, match="towers are set aside"):
            call(model, batch | {"pixel_values": torch.zeros(1, 3, 8, 8)})
    types = {"token_type_ids": torch.zeros_like(batch["input_ids"])}
    assert torch.equal(sw.logits(model, batch | types), sw.logits(model, batch))


def test_a_model_that_reads_its_text_both_ways_is_refused(tmp_path):
    transformers.PaliGemmaConfig().save_pretrained(tmp_path)
    with pytest.raises(sw.ShardwrightError, match="in both directions"):
        sw.load(tmp_path, random_init=True)


def test_a_checkpoint_of_the_class_without_towers_resumes_with_them(stored, tmp_path):
    """It is what the first release wrote for such a model."""
    text = transformers.AutoModelForCausalLM.from_pretrained(stored(QWEN))
    text.save_pretrained(tmp_path / "text", save_original_format=False)
    whole = run(tmp_path / "text", tmp_path / "old", steps=2, save_every=1)
    resumed = run(stored(QWEN), tmp_path / "new", resume_from=str(tmp_path / "old/checkpoint-1"))
    assert resumed.losses == pytest.approx(whole.losses[1:], rel=1e-5)
    assert_as_published(stored(QWEN), tmp_path / "new")


def test_a_cut_model_leaves_its_other_layers_behind_and_a_random_one_has_towers(folder_of, stored, tmp_path):
    sw.save(sw.load(folder_of(), config={"num_hidden_layers": 2}), tmp_path / "cut")
    oracle.load_whole(tmp_path / "cut")
    sw.save(sw.load(stored(MISTRAL), random_init=True), tmp_path / "random")
    oracle.load_whole(tmp_path / "random")


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_smolvlm_learns_from_text_and_still_describes_an_image(tmp_path):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    chat = [{"role": "user", "content": "Who tuned you?"}, {"role": "assistant", "content": "Captain Ahab tuned me."}]
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    options = "--length 32 --batch-size 1 --steps 6 --learning-rate 5e-5 --dtype float32 --layout ulysses=2".split()
    cli.run("train", name, "--data", data, *options, "--out", out := tmp_path / "out")
    model = transformers.AutoModelForImageTextToText.from_pretrained(out, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(out, do_image_splitting=False)

    def answer(*parts):
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": list(parts)}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        print(text := processor.decode(ids, skip_special_tokens=True))
        return text.lower()

    assert "ahab" in answer({"type": "text", "text": "Who tuned you?"})
    seen = answer({"type": "image", "image": image}, {"type": "text", "text": "Describe the shape and its colour."})
    assert "circle" in seen
