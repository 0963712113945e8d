"""The tutorial's own commands, on a tiny model and for two steps each."""

import json
import re

import pytest
from transformers import AutoTokenizer

from scripts import tutorial
from tests.jobs.quantize.test_quantize import EVEN
from tests.support import oracle, tiny


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_tutorial_runs_and_its_server_answers_as_transformers_does(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tiny.model(**EVEN, vocab_size=len(tokenizer), num_hidden_layers=2).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    page = re.sub(r"--steps \d+", "--steps 2", tutorial.PAGE.read_text().replace(tiny.SMOL, "model"))
    assert len(tutorial.executed(page, tmp_path)) == page.count("```sh")

    chat = [{"role": "user", "content": "What is 27 + 31?"}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = oracle.load_whole(tmp_path / "small").generate(**asked, max_new_tokens=16, do_sample=False)
    answer = tokenizer.decode(written[0, asked["input_ids"].shape[1] :], skip_special_tokens=True)
    assert json.loads((tmp_path / "reply.json").read_text())["choices"][0]["message"]["content"] == answer
