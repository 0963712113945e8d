"""Calibration on the model's own samples, and the report on held-out ones."""

import json
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer

import shardwright as sw
from shardwright.config.data import named_or_in_memory
from shardwright.config.quantize import QuantizeOptions
from shardwright.jobs.quantize import own_samples, run, samples
from tests.jobs.quantize.test_quantize import EVEN, assert_same, quantize, rows
from tests.support import cli, online, oracle, templates, tiny
from tests.support.preferences import written

SMALL = {"samples": 6, "length": 48, "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return online.model_in(tmp_path_factory.mktemp("model"), **EVEN)


def watched(folder, out, data=None, **options):
    """The report, and the samples."""
    seen, choose = [], run._samples
    watching = patch.object(run, "_samples", lambda *args: seen.append(choose(*args)) or seen[0])
    with watching, patch.object(own_samples, "SMALLEST_BATCH", 2):
        return sw.quantize(folder, data, out=out, **SMALL | options), seen[0]


def test_the_samples_depend_on_the_seed_and_on_no_rank_count_or_offload(on_ranks, folder, tmp_path):
    def tokens(ranks, name, **options):
        chosen = on_ranks(ranks, watched, folder, tmp_path / name, dtype="bfloat16", held_out=3, **options)[0][1]
        return [ids.tolist() for ids in [*chosen.calibrating, *(ids for _, ids in chosen.held_out)]]

    one = tokens(1, "one")
    assert len({tuple(ids) for ids in one}) == 9
    assert one == tokens(3, "three") != tokens(1, "other", seed=1)
    with patch.object(own_samples, "WEIGHTS_SHARE", 1e-9):
        assert (
            one
            == [ids.tolist() for ids in watched(folder, tmp_path / "offloaded", dtype="bfloat16")[1].calibrating]
            + one[6:]
        )


def test_each_kinds_figures_are_those_of_transformers(on_ranks, folder, tmp_path):
    report, chosen = on_ranks(2, watched, folder, tmp_path, length=160, held_out=6)[0]
    original, loaded = oracle.load(folder), oracle.load_whole(tmp_path)
    assert list(report.held_out) == ["own chats", "own prose", "own code"]
    for kind, found in report.held_out.items():
        every = [torch.from_numpy(ids)[None] for own, ids in chosen.held_out if own == kind]
        with torch.no_grad():
            p, q = (torch.cat([m(ids).logits[0, :-1] for ids in every]).log_softmax(-1) for m in (original, loaded))
        assert found.tokens == len(p)
        assert found.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-3)
        assert found.top_token_agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()), abs=0.01)


def test_chats_are_in_the_models_template_with_its_tools_and_its_reasoning(tmp_path):
    (tokenizer := tiny.tokenizer().__class__.from_pretrained(tiny.SMOL)).chat_template = templates.source("qwen3")
    tiny.model(**EVEN, vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "model")
    _, chosen = watched(tmp_path / "model", tmp_path / "out", samples=12, length=300, held_out=0, tokenizer=tokenizer)
    chats = [text for text in map(tokenizer.decode, chosen.calibrating) if text.startswith("<|im_start|>")]
    assert len(chats) == 6 and all("<|im_start|>assistant\n" in text for text in chats)
    assert sum("<tools>" in text for text in chats) == 1
    assert sum("assistant\n<think>\n\n</think>" in text for text in chats) == 3


def test_a_model_with_no_template_writes_its_chats_as_transcripts(tmp_path):
    (tokenizer := AutoTokenizer.from_pretrained(tiny.SMOL)).chat_template = None
    tiny.model(**EVEN, vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "model")
    _, chosen = watched(tmp_path / "model", tmp_path / "out", samples=8, held_out=0, tokenizer=tokenizer)
    begun = sorted(tokenizer.decode(ids).split()[0] for ids in chosen.calibrating[::2])
    assert begun == ["###", "A", "Q:", "User:"]


def test_own_samples_are_added_to_those_of_the_data(folder, tmp_path):
    given = watched(folder, tmp_path / "given", rows(12, 20), own_samples=0, held_out=0)[1].calibrating
    own = watched(folder, tmp_path / "own", samples=3, held_out=0)[1].calibrating
    report, both = watched(folder, tmp_path / "both", rows(12, 20), own_samples=3, held_out=0)
    assert list(map(list, both.calibrating)) == list(map(list, given + own))
    assert report.layers[0].tokens == sum(map(len, given + own))


def test_by_default_own_samples_make_up_for_too_few_tokens_if_the_model_can_write_them(folder, tmp_path):
    def own(name, data, **options):
        return watched(folder, tmp_path / name, data, held_out=0, **options)[1].own

    assert len(own("short", rows(12, 20))) == 3  # 6 rows of 20 lack 168 tokens
    assert not own("full", rows(12, 48)) and not own("rounded", rows(12, 20), method="rtn")
    with patch.object(samples, "ENOUGH", 170):
        assert len(own("enough", rows(12, 20))) == 1
    with patch.object(own_samples, "WEIGHTS_SHARE", 1e-9):
        assert not own("large", rows(12, 20))


def test_the_layer_that_loses_most_comes_first(tmp_path):
    model, name = tiny.model(**EVEN), "model.layers.1.mlp.up_proj"
    model.model.layers[1].post_attention_layernorm.weight.data[::16] = 0
    model.get_submodule(name).weight.data[:, ::16] = 9  # which sets each group's scale, and meets only zeros
    model.save_pretrained(tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "out", method="rtn")
    loaded, ids = oracle.load_decoded(tmp_path / "out"), tiny.ids(9, 32)[:1]
    before = model(ids, output_hidden_states=True).hidden_states[2].detach()
    model.get_submodule(name).weight.data = loaded.get_submodule(name).weight.data
    change = model(ids, output_hidden_states=True).hidden_states[2].detach() - before
    expected = float((change.square().sum(-1) / before.square().sum(-1)).mean().sqrt())
    assert (report.worst_layers[0].name, report.worst_layers[0].error) == (name, pytest.approx(expected, rel=1e-3))


def test_by_default_the_command_reports_on_each_file_and_on_the_models_own_samples(folder, tmp_path):
    files = [written(tmp_path / f"{name}.jsonl", rows(12, 20)) for name in ("secret", "laws")]
    given = "--data", files[0], "--data", files[1], "--samples", 4, "--length", 24
    printed = cli.run("quantize", folder, *given, "--out", tmp_path / "out").stdout
    kinds = json.loads((tmp_path / "out" / "quantization_report.json").read_text())["held_out"]
    assert kinds.keys() == {"secret", "laws", "own chats", "own code", "own prose"}
    assert all(f"{found['kl']:.4f}" in printed for found in kinds.values()) and "model.layers." in printed
    assert "secret" not in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    "given",
    [{}, {"data": rows(12, 20), "own_samples": 3}, {"data": rows(12, 20)}],
    ids=["alone", "beside data", "making up"],
)
def test_a_resume_takes_the_samples_that_its_run_wrote(folder, tmp_path, given):
    def stop(done, *_):
        if done == 2:
            raise KeyboardInterrupt

    options = SMALL | {"held_out": 0} | given
    sw.quantize(folder, out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        named = options | {"data": named_or_in_memory(options.get("data"))}
        run.quantize(QuantizeOptions(model=folder, out=tmp_path / "out", **named), stop)
    with pytest.raises(sw.ShardwrightError, match="has other samples"):
        sw.quantize(folder, out=tmp_path / "out", resume=True, seed=5, **options)
    with patch.object(own_samples.Author, "write", None):
        sw.quantize(folder, out=tmp_path / "out", resume=True, **options)
    assert_same(tmp_path / "whole", tmp_path / "out")


def test_a_model_in_memory_writes_its_samples_and_one_with_no_tokenizer_is_refused(folder, folder_of, tmp_path):
    sw.quantize(folder, out=tmp_path / "named", **SMALL)
    sw.quantize(oracle.load(folder), out=tmp_path / "live", tokenizer=AutoTokenizer.from_pretrained(folder), **SMALL)
    assert_same(tmp_path / "named", tmp_path / "live")
    with pytest.raises(sw.ShardwrightError, match="since it has no tokenizer; give --data"):
        sw.quantize(folder_of(**EVEN), out=tmp_path / "out")


def test_no_held_out_sample_is_calibrated_on_and_each_file_has_its_own(folder, tmp_path):
    every = rows(70, 12)
    files = [str(written(tmp_path / f"{name}.jsonl", x)) for name, x in (("large", every[:60]), ("small", every[60:]))]
    for name, options, expected in (
        ("weighted", {"data": files, "data_weights": "1,1", "samples": 14}, {"large": 8, "small": 3}),
        ("plain", {"data": files}, {"large": 8, "small": 8}),
        ("own", {"samples": 120, "held_out": 45, "length": 60}, {}),
    ):
        with patch.object(run, "_start", side_effect=KeyboardInterrupt) as start, pytest.raises(KeyboardInterrupt):
            sw.quantize(folder, out=tmp_path / name, **SMALL | {"length": 16} | options)
        chosen = start.call_args.args[5]
        held = [(kind, tuple(ids)) for kind, ids in chosen.held_out if not (expected and kind.startswith("own"))]
        assert {
            kind: count for kind, count in Counter(kind for kind, _ in held).items() if kind in expected
        } == expected
        written_out = [ids for kind, ids in held if expected or kind == "own prose"]
        assert not set(written_out) & set(map(tuple, chosen.calibrating))


def test_the_default_report_gives_way_to_a_memory_budget(folder, tmp_path):
    report = sw.quantize(folder, out=tmp_path, method="rtn", max_memory="1MB", length=64, dtype="float32")
    assert report.layers and report.kl is None


def test_a_list_is_of_paths_even_if_one_is_mistyped_and_never_of_paths_and_rows(folder, tmp_path):
    file = written(tmp_path / "my rows.jsonl", rows(12, 20))
    for call in (sw.quantize, sw.train):
        for missing in (str(tmp_path / "my rose.jsonl"), tmp_path / "rose"):
            with pytest.raises(sw.ShardwrightError, match="rose"):
                call(folder, [str(file), missing], out=tmp_path / "out")
        with pytest.raises(sw.ShardwrightError, match="both rows and the file"):
            call(
                folder,
                [str(file), "A row of text." if call is sw.quantize else {"text": "A row."}],
                out=tmp_path / "out",
            )
    with pytest.raises(sw.ShardwrightError, match="my rose"):
        sw.train(folder, [str(tmp_path / "my rose")], out=tmp_path / "out")
    for names in ([f"{file}#rows=5"], ["my logs/*.txt"], ["./my rose"], ["tests/my rose"]):
        assert named_or_in_memory(names) == names
    for texts in (["Hello", "A row of text.", ""], ["你好世界"]):
        assert named_or_in_memory(texts).rows == texts
