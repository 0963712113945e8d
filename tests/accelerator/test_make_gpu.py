"""Runs `make gpu` at a tiny size, on a host with one card."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.simulated import build

pytestmark = pytest.mark.simulated


def make_gpu(parts, folder, memory=1 << 33):
    page = folder / "performance.md"
    page.write_text("## Training\n\nKept.\n\n## GPU\n\nNothing yet.\n")
    environment = os.environ | build.environment(devices=1, memory=memory) | {"SIMULATED_BFLOAT16": "1"}
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"PARTS={parts} --tiny --page {page}"]
    done = subprocess.run(command, cwd=build.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    text = page.read_text()
    assert "Kept." in text and "Nothing yet" not in text
    assert text.count("\n### ") == len(parts.split())
    return text


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_self_test_shares_the_card_and_names_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")  # as NVIDIA's images do
    text = make_gpu("check", tmp_path)
    assert "on 2 x simulated accelerator" in text
    for kernel in ("bfloat16: flash attention", "with a soft cap: FlexAttention", "float32: memory-efficient"):
        assert kernel in text


@pytest.mark.thorough
def test_a_part_rewrites_its_section_alone(tmp_path):
    assert "One block of a tiny Llama" in make_gpu("gptq", tmp_path)


@pytest.mark.thorough
def test_the_speed_and_the_tests(tmp_path):
    assert "12 passed" in (text := make_gpu("tests speed", tmp_path))
    assert re.search(r"\| transformers with `fully_shard` \| [1-9]", text)


@pytest.mark.thorough
def test_the_mixture_and_qlora(tmp_path):
    text = make_gpu("mixture qlora", tmp_path)
    assert re.search(r"\| transformers with `fully_shard` \| [1-9]", text) and re.search(
        r"\| ours, QLoRA \| [1-9]", text
    )


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_longest_contexts(tmp_path):
    text = make_gpu("context peer-context", tmp_path, memory=40 * 10**6)
    ours, peers = (int(count.replace(",", "")) for count in re.findall(r"two steps of ([\d,]+) tokens", text))
    assert 0 < peers < ours


@pytest.mark.parametrize("hidden_cost", [0, 3e-5])
def test_the_search_ends_on_a_length_that_ran_and_is_near_the_limit(hidden_cost):
    ran = []

    def peak(length):
        if 20_000 + length + hidden_cost * length**2 > 80_000:
            raise RuntimeError("CUDA out of memory")
        ran.append(length)
        return 20_000 + length

    assert gpu.longest(peak, 8192, 80_000, 1 << 20) == max(ran)
    with pytest.raises(RuntimeError):
        peak(int(1.15 * max(ran)))


@pytest.mark.thorough
def test_sampling(tmp_path):
    assert re.search(r"\| ours \| [1-9].*\n\| transformers' `generate` \| [1-9]", make_gpu("sample", tmp_path))
