import errno
import os
from pathlib import Path
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import AutoModelForCausalLM, PreTrainedModel

import shardwright as sw
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.weights import hub
from tests.support import oracle, tiny
from tests.support.equal import assert_close


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("family", "layout", "broadcast"),
    [("llama", "fsdp", True), ("mixtral", "ring", False), ("gpt2", "tp", False), ("llama", "pp", False)],
)
def test_an_update_on_one_rank_is_seen_by_all_is_saved_and_spares_the_source(
    on_ranks, folder_of, tmp_path, family, layout, broadcast, offload
):
    def main(folder):
        model, reference, batch = (
            sw.load(folder, layout, "float32", offload=offload, broadcast=broadcast),
            oracle.load(folder),
            tiny.padded(),
        )
        assert_close(sw.logits(model, batch), oracle.run(reference, batch).logits, "logits")
        for one in (model, reference)[dist.get_rank() :]:
            one.get_input_embeddings().weight.data.mul_(1.5)
            with torch.no_grad():
                list(one.parameters())[3][0] = 0.25
        dist.barrier()
        expected = oracle.run(reference, batch).logits
        assert_close(sw.logits(model, batch), expected, "logits after the update")
        with pytest.raises(sw.ShardwrightError, match="no parameter"):
            sw.forward_backward(model, batch)
        sw.save(model, tmp_path)
        torch.testing.assert_close(oracle.load(tmp_path).state_dict(), reference.state_dict(), rtol=0, atol=0)

    before = contents(folder_of(family))
    on_ranks(2, main, folder_of(family))
    assert contents(folder_of(family)) == before


def test_auto_fills_the_budget_then_the_disk_and_says_so(folder_of, caplog):
    model = sw.load(folder_of(), dtype="float32", offload="auto", max_memory={"cpu": "100kB"})
    assert [isinstance(layer.mlp.up_proj.weight, LazyTensor) for layer in model.model.layers] == [False, True, True]
    assert "in shared host memory" in caplog.text
    assert "on disk" in caplog.text
    assert_close(sw.logits(model, tiny.plain()), oracle.load(folder_of())(**tiny.plain()).logits, "logits")


def test_too_little_host_memory_is_an_early_error(folder_of, monkeypatch):
    monkeypatch.setattr(usage, "free_bytes", lambda device: 1000)
    with pytest.raises(sw.ShardwrightError, match="offload to disk or auto"):
        sw.load(folder_of(), offload="cpu")


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    (tmp_path / "cgroup").write_text("0::/jobs/mine\n")
    for folder, limit in (("jobs", "1000"), ("jobs/mine", "max")):
        (tmp_path / folder).mkdir()
        for name, text in {
            "max": limit,
            "current": "700",
            "stat": "anon 400\ninactive_file 200\nactive_file 50",
        }.items():
            (tmp_path / folder / f"memory.{name}").write_text(text)
    assert usage.cgroup_room(tmp_path, tmp_path / "cgroup") == [550]


def test_a_full_disk_is_named_when_an_offloaded_weight_is_written(folder_of):
    model = sw.load(folder_of(), offload="disk")
    with (
        patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(sw.ShardwrightError, match="No space left"),
    ):
        model.lm_head.weight.zero_()


@pytest.mark.parametrize("device_map", ["cpu", "disk"])
@pytest.mark.thorough
def test_two_thousand_tensors_take_a_few_descriptors_and_leave_no_file(on_ranks, folder_of, device_map):
    def main(folder):
        process, files = psutil.Process(), set(os.listdir("/dev/shm"))
        before = process.num_fds()
        with sw.offloaded():
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
        assert len(list(model.parameters())) > 2000
        assert process.num_fds() - before <= 5
        assert set(os.listdir("/dev/shm")) == files
        assert not [file for file in Path(os.environ["SHARDWRIGHT_CACHE"]).iterdir() if file.is_file()]

    on_ranks(2, main, folder_of(num_hidden_layers=126, hidden_size=9, intermediate_size=2, head_dim=2))


@pytest.mark.parametrize("device_map", [None, "cuda", "disk", "auto"])
def test_from_pretrained_under_offloaded_generates_and_saves(on_ranks, folder_of, tmp_path, device_map):
    def main(folder):
        with sw.offloaded():
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
        reference, ids = AutoModelForCausalLM.from_pretrained(folder), tiny.ids(1, 5)
        dist.barrier()
        for one in (reference, model)[: 1 + dist.get_rank()]:
            one.model.norm.weight.data.neg_()
        dist.barrier()
        assert torch.equal(model.generate(ids, max_new_tokens=8), reference.generate(ids, max_new_tokens=8))
        model.save_pretrained(tmp_path / "all")
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path / "alone")
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "all")
        torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=0, atol=0)

    on_ranks(2, main, folder_of())
    assert contents(tmp_path / "all") == contents(tmp_path / "alone")


def test_an_encoder_decoder_runs_from_disk():
    with sw.offloaded():
        model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", device_map="disk")
    reference, ids = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small"), tiny.ids(1, 5)
    assert torch.equal(model.generate(ids, max_new_tokens=3), reference.generate(ids, max_new_tokens=3))


def test_from_pretrained_is_restored_after_an_error(folder_of):
    original = vars(PreTrainedModel)["from_pretrained"]
    with pytest.raises(sw.ShardwrightError, match="use cuda, cpu, disk or auto"), sw.offloaded():
        AutoModelForCausalLM.from_pretrained(folder_of(), device_map="balanced")
    assert vars(PreTrainedModel)["from_pretrained"] is original


@pytest.mark.thorough
def test_one_rank_asks_the_hub_and_all_hear_that_the_model_is_gated(on_ranks):
    def main():
        download = Mock(side_effect=GatedRepoError("no", response=Mock()))
        with (
            patch.object(hub.hub, "snapshot_download", download),
            pytest.raises(sw.ShardwrightError, match="owner/model is gated"),
        ):
            sw.load("owner/model")
        return download.call_count

    assert on_ranks(2, main) == [1, 0]


def test_an_untied_embedding_has_left_when_the_blocks_run(folder_of):
    folder, ids, alive = folder_of(tie_word_embeddings=False), tiny.ids(2, 9), []
    model = sw.load(folder, dtype="float32", offload="disk")
    embedding, block = model.get_input_embeddings(), model.model.layers[1]
    block.mlp.register_forward_pre_hook(
        lambda mlp, _: alive.append([not isinstance(x.weight, LazyTensor) for x in (embedding, mlp.up_proj)])
    )
    assert_close(sw.logits(model, {"input_ids": ids}), oracle.load(folder)(ids).logits, "logits")
    assert alive == [[False, True]]
