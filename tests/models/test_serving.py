import json
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AddedToken, AutoTokenizer

import shardwright as sw
from shardwright.models import serving

TOKENIZER = Path(__file__).parents[1] / "stored" / "runs-1" / "tokenizer"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(folder, layout="fsdp", **options):
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | options)
    return sw.load(folder, layout, "float32", adapter=config).get_base_model()


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("mistral", {"r": 16}, []),
        ("mistral", {"r": 17}, ["need --max-lora-rank 32"]),
        ("mistral", {"rank_pattern": {"layers.1.self_attn.q_proj": 100}}, ["need --max-lora-rank 128"]),
        ("mistral", {"r": 513}, ["will refuse this adapter, since its rank of 513 is above 512; to serve it, pass"]),
        ("mistral", {"use_dora": True}, ["will refuse this adapter, since it uses DoRA"]),
        ("mistral", {"modules_to_save": ["lm_head"]}, ["whole tensors (lm_head.weight)"]),
        ("mistral", {"target_modules": ["lm_head"]}, ["LoRA on the head in some families only"]),
        ("llama", {"bias": "lora_only"}, ["whole tensors (model.layers.0.self_attn.q_proj.bias"]),
        ("qwen3_moe", {}, []),
        ("qwen3_moe", {"target_parameters": EXPERTS, "r": 32}, ["rank 32", "--enable-mixed-moe-lora-format"]),
        ("qwen3_moe", {"target_parameters": EXPERTS[1:]}, ["only one of the experts' matrices"]),
    ],
)
def test_the_notes_say_what_vllm_needs_of_an_adapter(folder_of, family, options, expected):
    notes = serving.adapter_notes(adapted(folder_of(family), **options))
    assert len(notes) == len(expected), notes
    assert all(part in note for part, note in zip(expected, notes, strict=True)), notes


def test_an_embedding_that_is_trained_or_was_resized_is_a_whole_tensor(folder_of):
    trained, resized = adapted(folder_of("mistral")), adapted(folder_of("mistral"))
    trained.get_input_embeddings().weight.requires_grad_()
    resized.config.vocab_size += 1
    assert "whole tensors (model.embed_tokens.weight); to serve it, pass --merge" in serving.adapter_notes(trained)[0]
    assert "whole tensors (the resized embedding)" in serving.adapter_notes(resized)[0]


@pytest.mark.thorough
def test_the_first_stage_hears_of_the_last_stages_head(on_ranks, folder_of):
    def main(folder):
        return serving.adapter_notes(adapted(folder, "pp", target_modules=["q_proj", "lm_head"]))

    first, last = on_ranks(2, main, folder_of("mistral"))
    assert first == last and "LoRA on the head" in first[0]


def test_a_saved_tokenizer_has_the_keys_of_transformers_4_and_is_the_same_in_5(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, image_token="<image>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<call>"]})
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    serving.save_tokenizer(tokenizer, tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<call>"]
    assert config["extra_special_tokens"] == {"image_token": "<image>"}
    added = config["added_tokens_decoder"][str(tokenizer.convert_tokens_to_ids("<think>"))]
    assert (added["content"], added["special"]) == ("<think>", False)
    again, text = AutoTokenizer.from_pretrained(tmp_path), "tide<think><call> and <image>"
    assert again(text) == tokenizer(text)
    for name in ("special_tokens_map", "extra_special_tokens", "added_tokens_decoder", "chat_template", "image_token"):
        assert getattr(again, name) == getattr(tokenizer, name)


def test_sentencepieces_file_stays_with_its_tokenizer(tmp_path):
    shutil.copytree(TOKENIZER, tmp_path / "source")
    (tmp_path / "source" / "tokenizer.model").write_bytes(b"pieces")
    serving.save_tokenizer(AutoTokenizer.from_pretrained(tmp_path / "source"), tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.model").read_bytes() == b"pieces"
