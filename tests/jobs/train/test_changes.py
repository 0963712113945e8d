"""--set and --freeze."""

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from shardwright.models import freezing
from shardwright.models.blueprint import Blueprint
from tests.jobs.train.test_runs import run
from tests.support import oracle, tiny
from tests.support.equal import assert_step

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    "entries",
    [
        ['rope_scaling={"type": "yarn", "factor": 4.0}', "rms_norm_eps=1e-2"],
        [
            "max_position_embeddings=32",
            "rope_parameters.factor=4.0",
            "rope_parameters.rope_type=yarn",
            "rms_norm_eps=0.01",
        ],
    ],
)
def test_yarn_is_trained_as_transformers_runs_it_and_is_saved(folder_of, tmp_path, entries):
    folder = folder_of("qwen3", max_position_embeddings=8, rope_theta=77.0)
    run(folder, tmp_path, steps=1, set=entries)
    saved = oracle.load_whole(tmp_path).config
    assert (saved.rope_parameters, saved.max_position_embeddings) == (YARN | {"rope_theta": 77.0}, 32)
    assert saved.rms_norm_eps == 0.01
    reference = oracle.load(folder, rope_parameters=saved.rope_parameters, max_position_embeddings=32)
    assert_step(sw.load(folder, dtype="float32", config={"rope_scaling": YARN}), reference, tiny.packed())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": ["hidden_sise=3"]}, "did you mean hidden_size"),
        ({"set": ["hidden_size"]}, "write KEY=VALUE"),
        ({"set": ["hidden_size=wide"]}, "cannot take hidden_size='wide'"),
        ({"set": ["rope_scaling={factor: 2}"]}, "not JSON"),
        ({"set": ["rope_scaling.factor=2"]}, "without a rope_type"),
        ({"set": ["rope_scaling.type=yarn"]}, "needs a factor"),
        ({"set": ['rope_scaling={"type": "linear", "factor": "4"}']}, "use a number"),
        ({"set": ["rope_parameters.full_attention.rope_theta=5"]}, "has no 'rope_parameters.full"),
        ({"set": ["intermediate_size=8"]}, "do not fit its config"),
        ({"freeze": ["embed"]}, "matches no parameter"),
        ({"freeze": ["re:("]}, "not a pattern"),
        ({"freeze": ["*"]}, "nothing to train"),
    ],
)
def test_mistakes_are_named(folder_of, options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        run(folder_of(), None, steps=1, **options)


@pytest.mark.parametrize("layout", ["pp=2", "fsdp=2"])
def test_what_is_frozen_is_saved_as_it_was_and_the_rest_trains(on_ranks, folder_of, tmp_path, layout):
    options = {"steps": 2, "freeze": ["lm_head,layers.[01]", r"re:.*\.bias$"], "weight_decay": 0.1, "save_every": 1}
    losses = on_ranks(2, run, folder_of(), tmp_path, layout=layout, **options)[0].losses
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (folder_of(), tmp_path))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if key.endswith("weight") and (".2." in key or key == "model.norm.weight")}
    assert run(folder_of(), None, resume_from=str(tmp_path / "checkpoint-1")).losses == pytest.approx(losses[1:], 1e-5)


def test_ranges_are_of_numbers_and_dots_reach_one_kind_of_layer(folder_of):
    frozen = freezing.matching(tiny.model(num_hidden_layers=13), ["layers.[2-11]"])
    assert {int(name.split(".")[2]) for name in frozen} == set(range(2, 12))
    changed = Blueprint.read(folder_of("gemma3_text"), overrides={"rope_parameters.sliding_attention.rope_theta": 5.0})
    assert [rope["rope_theta"] == 5 for _, rope in sorted(changed.config.rope_parameters.items())] == [False, True]
