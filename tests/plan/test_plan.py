import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.config.layout import RANK_AXES, parse
from shardwright.config.shared import LoraOptions
from shardwright.generate import sampler
from shardwright.kernels.attention.products import Products
from shardwright.models import lora
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import state_of
from shardwright.plan import dry_run
from shardwright.plan.choices import Choice, Job
from shardwright.plan.cost import DRY_RUN_MARGIN
from shardwright.plan.model import PlannedModel
from shardwright.plan.run import Planner
from shardwright.runtime import hardware
from tests.support import cli, oracle, published, tiny
from tests.support.allocations import measured, peak_above_start
from tests.support.equal import assert_step, ranks_of

STORED = Path(__file__).parents[1] / "stored"
DEEP = {"num_hidden_layers": 10, "hidden_size": 144, "head_dim": 16, "intermediate_size": 400}
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": 32}
SEVEN_B |= {"head_dim": 128, "num_hidden_layers": 32, "vocab_size": 32000}


@pytest.mark.parametrize(
    ("layout", "choice"),
    [
        (
            f"{axis}=2",
            Choice(grad_checkpoint=axis in ("ring", "tp"), micro_batch_size=1 if axis in ("pp", "ddp") else 7),
        )
        for axis in RANK_AXES
    ]
    + [("fsdp=2,ring=2", Choice(zero=2, grad_checkpoint=True, keep_attention=True, micro_batch_size=1))],
)
@pytest.mark.sample(2)
def test_a_dry_run_gives_the_real_steps_memory_and_bytes(on_ranks, folder_of, layout, choice):
    def main(folder):
        options = {key: value for key, value in vars(choice).items() if key != "micro_batch_size"}
        return measured(sw.load(folder, layout, "float32", **options), tiny.plain(7, 160), choice.micro_batch_size)

    folder, ranks = folder_of(**DEEP), ranks_of(layout)
    peak, sent = map(max, zip(*on_ranks(ranks, main, folder), strict=True))
    planner = Planner(PlannedModel(Blueprint.read(folder)), hardware.read("a100"))
    guess = dry_run.run(
        planner.subject, planner.spec, Job(ranks, 160, 7, "float32"), parse(layout, ranks), choice, "cpu"
    )
    assert peak / DRY_RUN_MARGIN <= sum(guess.memory.values()) <= 1.1 * peak
    assert guess.bytes_sent == pytest.approx(sent, rel=0.01)


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", "ep=2"), ("mamba2", "ulysses=2")])
@pytest.mark.thorough
def test_experts_and_scans_have_a_dry_run_too(on_ranks, folder_of, family, layout):
    def main(folder):
        # A dry run leaves out the 1.5 MB of tiles in oneDNN's attention, which only a model this small would notice.
        with patch.object(Products, "suits", lambda *_: False):
            return measured(sw.load(folder, layout, "float32"), tiny.plain(2, 512), 2)

    sizes = {"num_experts": 8, "output_router_logits": False} if layout == "ep=2" else {"num_heads": 10, "head_dim": 8}
    folder = folder_of(family, **sizes, n_groups=1, state_size=8, chunk_size=32)
    peak, sent = map(max, zip(*on_ranks(2, main, folder), strict=True))
    planner, choice = (
        Planner(PlannedModel(Blueprint.read(folder)), hardware.read("a100")),
        Choice(micro_batch_size=2),
    )
    guess = dry_run.run(planner.subject, planner.spec, Job(2, 512, 2, "float32"), parse(layout, 2), choice, "cpu")
    # A dry run takes the routing to be even, and this one is not.
    assert sum(guess.memory.values()) == pytest.approx(peak, rel=0.15)
    assert guess.bytes_sent == pytest.approx(sent, rel=0.15)


@pytest.mark.thorough
def test_qlora_has_a_dry_run_that_matches_the_real_one(on_ranks, folder_of):
    def main(folder):
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model = sw.load(folder, "fsdp", "float32", adapter=config, packed="nf4")
        held = [(w.local.nbytes, w.parameter.requires_grad) for w in state_of(model).params]
        step = peak_above_start(lambda: sw.forward_backward(model, tiny.plain(2, 32)))
        return sum(size * (3 if trains else 1) for size, trains in held) + step, model.get_nb_trainable_parameters()[0]

    peak, count = max(on_ranks(2, main, folder := folder_of(**DEEP)))
    machine = replace(hardware.read("a100"), device="cpu")
    subject = PlannedModel(
        blueprint := Blueprint.read(folder), lora.asked_for(LoraOptions(qlora=True), blueprint), "nf4"
    )
    planner, choice = Planner(subject, machine), Choice(micro_batch_size=1)
    guess = dry_run.run(subject, planner.spec, Job(2, 32, 2, "float32"), parse("fsdp", 2), choice, "cpu")
    assert peak / DRY_RUN_MARGIN <= sum(guess.memory.values()) <= 1.1 * peak
    assert planner.trained_parameters == count


@pytest.mark.thorough
def test_a_quantized_config_is_planned_and_adapters_need_less(tmp_path):
    tiny.config(**SEVEN_B, quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    options = {"hardware": "h100", "ranks": 1, "length": 512, "top": 1}
    reports = [sw.plan(tmp_path, **options, **more) for more in ({"lora": 1}, {"lora": 1, "qlora": True})]
    with torch.device("meta"):
        assert reports[0].parameters == transformers.LlamaForCausalLM(tiny.config(**SEVEN_B)).num_parameters()
    shares = [report.candidates[0].memory["weights"] / report.parameters for report in reports]
    assert shares == pytest.approx([2, 1], abs=0.03)  # bfloat16, and FP8 but for the embedding
    assert "--lora 1 --qlora" in reports[1].candidates[0].command and reports[1].candidates[0].confirmed


@pytest.mark.parametrize(
    ("kinds", "runs", "times"),
    [("a" * 40, [3, 4], 36), ("aaab" * 10, [4, 8], 8), ("ddd" + "e" * 58, [6, 7], 54), ("ab", [2], 0)],
)
def test_a_dry_run_runs_each_kind_of_layer_in_proportion(kinds, runs, times):
    layers = {index: SimpleNamespace(parameters=ord(kind), mixers=[]) for index, kind in enumerate(kinds)}
    found = dry_run.Depths.of(SimpleNamespace(layers=layers), range(len(kinds)), 0)
    assert (found.runs, found.times, found.times_by_size) == (runs, times, times)


def test_what_has_no_dry_run_fits_only_with_a_margin(seven):
    def best(memory):
        planner = Planner(PlannedModel(Blueprint.read(seven)), replace(hardware.read("h100"), memory=memory), "fsdp=8")
        fixed = {"zero": 3, "grad_checkpoint": False, "cpu_offload": False}
        with patch.object(dry_run, "run", side_effect=RuntimeError("it needs values")):
            return planner.candidates(Job(8, 4096, 8, "bfloat16", fixed=fixed), 1)[0]

    roomy = best(1e12)
    assert roomy.fits and not roomy.confirmed and not best(1.15 * roomy.peak_memory_bytes).fits


@pytest.mark.parametrize("layout", ["fsdp=2", "tpsp=2"])
def test_gradients_on_the_host_take_no_room_on_the_device(tmp_path, layout):
    def peak(layers):
        tiny.config(**SEVEN_B | {"num_hidden_layers": layers}).save_pretrained(tmp_path)
        planner = Planner(PlannedModel(Blueprint.read(tmp_path)), hardware.read("h100"), layout)
        fixed = {"zero": 3, "grad_checkpoint": True, "activation_offload": "cpu", "cpu_offload": True}
        (found,) = planner.candidates(Job(2, 64, 2, "bfloat16", fixed=fixed | {"micro_batch_size": 2}), 1)
        assert found.confirmed
        return found.peak_memory_bytes

    assert peak(32) < 1.01 * peak(8)


@pytest.mark.parametrize("layout", ["odysseus=2", "ring=2", "tpsp=2"])
@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.sample
def test_the_cost_model_knows_what_a_long_block_holds(seven, layout, offload):
    fixed = {"zero": 3, "grad_checkpoint": True, "keep_attention": False, "activation_offload": offload}
    planner = Planner(PlannedModel(Blueprint.read(seven)), hardware.read("h200"), layout)
    job = Job(2, 131072, 1, "bfloat16", fixed=fixed | {"cpu_offload": True})
    with patch.object(Planner, "_confirm", lambda self, job, layout, guess: guess):
        (guess,) = Planner(planner.subject, planner.hardware, layout).candidates(job, 1)
    (found,) = planner.candidates(job, 1)
    assert found.confirmed and not guess.confirmed
    assert guess.peak_memory_bytes == pytest.approx(found.peak_memory_bytes, rel=0.2)


def test_a_dry_run_takes_an_indexer_whose_weights_have_no_gradient(tmp_path):
    transformers.GlmMoeDsaConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    planner = Planner(PlannedModel(Blueprint.read(tmp_path)), hardware.read("h100"), "fsdp=16,ep=16")
    assert planner.candidates(Job(16, 64, 16, "bfloat16"), 1)[0].confirmed, planner.notes


def test_ep_is_offered_and_an_offload_must_fit_the_host(tmp_path):
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(tmp_path)

    def ranked(ranks, machine):
        return Planner(PlannedModel(Blueprint.read(tmp_path)), machine).candidates(
            Job(ranks, 4096, 16, "bfloat16"), 100, confirmed=0
        )

    h100 = hardware.read("h100")
    with patch.object(Planner, "_confirm", lambda self, job, layout, guess: guess):
        assert "ep=" in ranked(8, h100)[0].layout
        best = ranked(2, h100)[0]
        assert best.fits and best.cpu_offload and best.host_memory_bytes >= 16 * 30.5e9 / 2
        assert not ranked(2, replace(h100, host_memory=200e9))[0].fits


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    tiny.config(**SEVEN_B).save_pretrained(folder := tmp_path_factory.mktemp("seven"))
    return folder


@pytest.mark.thorough
def test_a_config_alone_is_ranked_confirmed_and_plotted(seven, tmp_path):
    report = cli.report(
        "plan", seven, *"--ranks 64 --hardware h100 --length 131072 --batch-size 4 --plot".split(), tmp_path / "p.png"
    )
    best, seconds = report["candidates"][0], [one["seconds_per_step"] for one in report["candidates"]]
    assert best["fits"] and best["confirmed"]
    assert best["peak_memory_bytes"] == sum(best["memory"].values()) < 80e9
    assert seconds == sorted(seconds)
    assert parse(best["layout"], 64).data <= 4
    assert f"--layout {best['layout']}" in best["command"]
    assert (tmp_path / "p.png").stat().st_size


@pytest.mark.thorough
def test_when_nothing_fits_it_says_what_would_and_that_is_so(seven):
    def best(**options):
        report = sw.plan(
            seven, **{"hardware": "a100", "ranks": 2, "memory": "16GB", "batch_size": 1, "top": 1} | options
        )
        return report, report.candidates[0].fits

    report, fits = best(length=1 << 18)
    assert not fits
    assert report.longest_length and best(length=report.longest_length)[1]
    assert best(length=1 << 18, ranks=report.fewest_ranks)[1]
    longest, fits = best(length="max")
    assert fits
    assert not best(length=2 * longest.length)[1]


@pytest.mark.thorough
def test_a_layout_that_the_model_refuses_is_left_out_and_the_command_runs(folder_of):
    report = sw.plan(folder_of("bloom"), ranks=2, hardware=STORED / "hardware-1.yaml", length=16, dtype="float32")
    assert not {one.layout for one in report.candidates} & {"tpsp=2", "odysseus=2"}
    assert any("cannot have its layers split by tpsp=2" in note for note in report.notes)
    assert cli.report(*shlex.split(report.candidates[0].command.replace("DATA", "random"))[1:], "--steps", 1)["losses"]


@pytest.mark.thorough
def test_auto_says_what_it_chose_and_is_equal(on_ranks, folder_of):
    def main(folder):
        assert_step(sw.load(folder, "auto", "float32", length=17, batch_size=3), oracle.load(folder), tiny.plain())

    on_ranks(2, main, folder_of())
    done = cli.run(
        "train",
        folder_of(),
        *"--data random --layout auto --ranks 2 --length 32 --batch-size 1 --steps 1 --json".split(),
    )
    assert f"auto chose {json.loads(done.stdout)['layout']}" in done.stderr
    assert sw.parallelize(tiny.model(), "auto")(tiny.ids(1, 3)).logits.dtype == torch.float32


@pytest.mark.thorough
def test_where_nothing_fits_there_is_still_a_report(folder_of):
    report = sw.plan(folder_of(), hardware="h100", memory="1kB", ranks=2, batch_size=8, length=64, layout="ddp=2")
    assert not report.candidates[0].fits
    assert (report.longest_length, report.fewest_ranks) == (None, None)


def test_a_hardware_file_takes_units_and_names_its_mistakes(tmp_path):
    found = hardware.read(STORED / "hardware-1.yaml")
    assert (found.memory, found.flops, found.bandwidth_between, found.latency_within) == pytest.approx(
        (24 * 2**30, 165e12, 1.25e9, 8e-6)
    )
    for text, message in [
        ("memory: 1GB", "lacks ranks_per_host"),
        ("like: h100\nmemroy: 1", "unknown memroy"),
        ("like: h100\nflops: -1", "flops in"),
    ]:
        (tmp_path / "cluster.yaml").write_text(text)
        with pytest.raises(sw.ShardwrightError, match=message):
            hardware.read(tmp_path / "cluster.yaml")


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_text"])
def test_the_cache_that_is_planned_is_the_one_that_sampling_makes(tmp_path, family):
    published.model(family).save_pretrained(tmp_path)
    options = {"ranks": 2, "layout": "fsdp", "hardware": "h100", "dtype": "float32", "length": 64}
    (one, *_), model = (
        sw.plan(tmp_path, batch_size=3, generations=4, **options).candidates,
        sw.load(tmp_path, dtype="float32"),
    )
    sw.generate(model, [[5]], max_new_tokens=1)
    kept = sampler._footprints[state_of(model)]
    assert one.cache_bytes == 6 * (64 * kept.token_bytes + kept.slot_bytes) < one.sampling_memory_bytes
    assert "--batch-size 3 " in one.command and "--generations 4" in one.command
