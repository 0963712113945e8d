import pytest
import torch
from peft import AutoPeftModelForCausalLM

import shardwright as sw
from shardwright.models import control_tokens
from shardwright.models.blueprint import Blueprint
from tests.support import preferences, templates, tiny
from tests.support.templates import say

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def test_lora_on_a_base_that_never_learned_its_end_of_turn_stops_in_peft(tmp_path):
    tokenizer = templates.tokenizer_for(TEMPLATE, "<user><assistant><spare><end>")
    model, rows = tiny.model("mistral", vocab_size=len(tokenizer)), tokenizer("<user><assistant><spare><end>").input_ids
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        table[rows] = table[rows[0]] + 1e-5 * torch.randn(4, table.shape[1])
    for part in (model, tokenizer):
        part.save_pretrained(base := tmp_path / "base")
    assert control_tokens.untrained(Blueprint.read(base), [rows[-1], tokenizer.eos_token_id]) == rows[-1:]
    file = preferences.written(tmp_path / "chat.jsonl", [{"messages": [say("user", "?"), say("assistant", "Hi")]}])
    options = {"lora": 4, "steps": 30, "learning_rate": 0.02, "save_every": 15}
    whole = sw.train(base, file, out=tmp_path / "out", dtype="float32", **options)
    again = sw.train(base, file, resume_from=tmp_path / "out/checkpoint-15")
    assert again.losses == whole.losses[15:]
    ids = torch.tensor([tokenizer("<user>?<end><assistant>Hi").input_ids])
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits[0, -1].softmax(0)[rows[-1]] > 0.8


@pytest.mark.parametrize(
    ("theirs", "used", "refused"),
    [("<end><user>", [], True), ("<user><spare>", ["<end>"], True), ("<user><spare>", ["<user>"], False)],
)
def test_a_second_model_must_mean_the_same_by_the_tokens_that_are_used(theirs, used, refused):
    ours, other = (templates.tokenizer_for(None, markers) for markers in ("<user><end>", theirs))
    try:
        control_tokens.verify_same_meaning(ours, other, ours.convert_tokens_to_ids(used), "the teacher")
    except sw.ShardwrightError:
        assert refused
    else:
        assert not refused
