"""What a job saves and generates is the same on an accelerator."""

import pytest

from tests.support import rotary, saved, templates, tiny
from tests.support.options import generate


def test_a_small_update_is_saved_with_the_bytes_that_the_cpu_saves(on_accelerator, tmp_path):
    folder = saved.source(tmp_path / "source")
    saved.nudge_and_save(folder, "fsdp", tmp_path / "cpu", "bfloat16")
    on_accelerator(2, saved.nudge_and_save, folder, "fsdp", tmp_path / "device", "bfloat16")
    cpu, device, source = ((tmp_path / x / "model.safetensors").read_bytes() for x in ("cpu", "device", "source"))
    assert cpu == device != source


@pytest.mark.parametrize("kind", rotary.SCHEMES)
def test_each_document_has_the_rotary_frequencies_of_its_own_length(on_accelerator, folder_of, kind):
    on_accelerator(2, rotary.assert_each_alone, rotary.folder(folder_of, kind), "ring")


def test_answers_end_at_stop_strings_as_on_the_cpu(on_accelerator, tmp_path):
    tokenizer = templates.tokenizer_for(None)
    model = tiny.model(vocab_size=len(tokenizer))
    model.generation_config.stop_strings = list("abcdefghijklmnopqrstuvwxyz")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("Why?\nName a whale.\nHi\n")
    options = {"dtype": "float32", "prompts": tmp_path / "prompts.txt", "max_new_tokens": 12, "batch_size": 2}
    expected = generate(tmp_path, **options)
    assert on_accelerator(2, generate, tmp_path, **options)[0] == expected
    assert expected.tokens < 36
