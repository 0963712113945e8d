"""The model's own samples, and training that keeps it quantized, on the accelerator."""

import pytest

import shardwright as sw
from tests.jobs.quantize.test_quantize import EVEN
from tests.jobs.train.test_keep_quantized import DATA, MIXTURES, RUN, with_only_experts
from tests.support import online, tiny
from tests.support.equal import assert_close


@pytest.mark.parametrize(("layout", "more"), [("tp", {}), ("fsdp", {"cpu_offload": True})], ids=str)
@pytest.mark.sample
def test_quantizing_with_no_data_and_then_distilling_is_as_on_the_cpu(on_accelerator, tmp_path, layout, more):
    def main(name, **options):
        out = tmp_path / name
        report = sw.quantize(folder, out=out, scheme="W8A16", samples=3, length=12, held_out=2, dtype="float32")
        options |= {"code_rate": 0.4}
        tuned = sw.train(out, DATA, objective="distill", teacher=folder, out=out / "tuned", **RUN | options)
        return [report.kl, report.worst_layers[0].error, *tuned.losses]

    folder = online.model_in(tmp_path / "model", **EVEN, num_hidden_layers=2)
    assert on_accelerator(2, main, "device", layout=layout, **more)[0] == pytest.approx(main("host"), rel=0.05)


@pytest.mark.parametrize(
    ("family", "scheme", "layout"), [("qwen3_moe", "MXFP4", "ep"), ("llama4_text", "NVFP4", "fsdp")]
)
@pytest.mark.sample
def test_experts_round_their_inputs_as_on_the_cpu(on_accelerator, tmp_path, family, scheme, layout):
    def main(**options):
        run = online.watched(folder, DATA, **RUN | {"steps": 1} | options)
        ((_, found),) = run.updates
        return run.report.losses, {name: gradient.cpu() for name, (_, gradient) in found.items()}

    tiny.model(family, **EVEN | MIXTURES[family] | {"hidden_size": 64}, num_hidden_layers=1).bfloat16().save_pretrained(
        tmp_path / "model"
    )
    folder = with_only_experts(tmp_path / "model", tmp_path / "out", scheme)
    (losses, found), (host_losses, on_host) = on_accelerator(2, main, layout=layout)[0], main()
    assert losses == pytest.approx(host_losses, rel=1e-5)
    for name, expected in on_host.items():
        assert_close(found[name], expected, name, floor=1e-7)
