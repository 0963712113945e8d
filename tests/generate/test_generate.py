"""`sw.generate` gives one device's samples, for every kind of layer and under every layout."""

import copy
import time
from functools import cache
from unittest.mock import patch

import peft
import pytest
import tokenizers
import torch

import shardwright as sw
from shardwright.generate import budget, engine, own, sampler
from shardwright.generate import cache as caching
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import collectives, job
from tests.support import adapters, generating, oracle, published, templates, tiny
from tests.support.allocations import peak_above_start
from tests.support.equal import assert_close
from tests.support.generating import LIMITS, assert_logprobs, assert_sampled, prompts, sampled, small, tokens_of

# Windows with a soft cap, sinks, learned positions, latent attention, shared keys and values, chunks, the delta rule,
# KDA, Mamba 1 and 2, a short convolution, two kinds of indexer, and a table of positions that is given the row's count.
FAMILIES = "gemma2 gpt_oss gpt2 deepseek_v3 gemma4_text llama4_text qwen3_5_text kimi_linear jamba nemotron_h".split()
FAMILIES += "lfm2 deepseek_v32 qwen4_text bart".split()


def model_of(family):
    return tiny.model(family) if family in tiny.FAMILIES else published.model(family)


def laid_out(family="llama", layout="fsdp", **options):
    return sw.parallelize(model_of(family), layout, "float32", **options)


def tokens_under(family, layout, **options):
    return assert_sampled(model_of(family), layout, is_fast=family not in ("bloom", "minimax", "roberta"), **options)


on_one_device = cache(lambda family: tokens_under(family, "fsdp"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(7)
def test_every_kind_of_layer_gives_its_own_logprobs_over_the_cache(family):
    assert tokens_under(family, "fsdp", page=3) == on_one_device(family)


@pytest.mark.parametrize("family", ["mistral", "mamba", "bloom"])
def test_greedy_tokens_and_their_ends_are_transformers(family):
    reference = model_of(family)
    stop = int(reference.generate(torch.tensor([prompts()[2]]), max_new_tokens=3)[0, -1])
    reference.generation_config.eos_token_id = [2, stop]
    found = sw.generate(sw.parallelize(copy.deepcopy(reference), "fsdp"), prompts(), max_new_tokens=LIMITS)
    for prompt, limit, (one,) in zip(prompts(), LIMITS, found, strict=True):
        assert (
            one.token_ids == reference.generate(torch.tensor([prompt]), max_new_tokens=limit)[0, len(prompt) :].tolist()
        )
        assert one.finish_reason == ("stop" if one.token_ids[-1] in (2, stop) else "length")
    assert {one.finish_reason for (one,) in found} == {"length", "stop"}


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "ring", "ulysses", "tp", "tpsp", "odysseus", "pp"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
@pytest.mark.sample(2)
def test_a_seed_gives_the_same_samples_under_every_axis(on_ranks, family, layout):
    assert on_ranks(2, tokens_under, family, layout) == [on_one_device(family)] * 2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "ep"),
        (3, "pp"),
        (3, "tp"),
        (4, "pp=2,fsdp=2,ep=2"),
        (4, "tp=2,pp=2"),
        (4, "ring=2,tpsp=2"),
        (4, "fsdp=2,ep=2,tp=2"),
    ],
)
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.sample(2)
def test_axes_combine_whether_or_not_the_weights_fit(on_ranks, ranks, layout, fits):
    def main():
        with patch.object(budget, "WEIGHTS_SHARE", 0.6 if fits else -1):
            return tokens_under("qwen2_moe", layout)

    assert on_ranks(ranks, main) == [on_one_device("qwen2_moe")] * ranks


@pytest.mark.parametrize(
    ("family", "layout"), [("bloom", "fsdp"), ("minimax", "ep"), ("roberta", "ring"), ("bloom", "tp")]
)
@pytest.mark.sample(1)
def test_other_families_run_their_own_generate_with_the_same_samples(on_ranks, family, layout):
    assert on_ranks(2, tokens_under, family, layout) == [on_one_device(family)] * 2


@pytest.mark.parametrize("family", ["minimax_m3_vl_text", "recurrent_gemma"])
def test_neither_padding_nor_an_earlier_call_reaches_the_own_generate(family):
    model = laid_out(family)
    for options in ({}, {"n": 1}, {"n": 1, "seed": 1}):
        assert_logprobs(model_of(family), prompts(), sampled(model, **options)[0], 0.8)


def test_the_own_generate_draws_what_the_cache_draws_and_the_log_says_so():
    with patch.object(sampler.probe, "obstacle", return_value="of a test"), patch.object(sampler, "warn_once") as said:
        found = assert_sampled(model_of("llama"), "fsdp", is_fast=False)
    assert found == on_one_device("llama")
    assert "samples by its own generate, which is slower, because of a test" in said.call_args.args[0]


def test_the_own_generate_is_refused_under_pp(on_ranks):
    def main():
        with pytest.raises(sw.ShardwrightError, match=r"cannot be sampled from under pp, because .*; use fsdp or tp"):
            sampled(laid_out("bloom", "pp"))

    on_ranks(2, main)


def test_the_probe_finds_a_family_that_the_cache_would_get_wrong():
    model = sw.parallelize(tiny.model("mamba", state_size=5), "fsdp")
    with patch("torch.Tensor.index_copy_", lambda self, *_: self), patch.object(own, "run") as slowly:
        sampler.sample(
            state_of(model),
            [sampler.Request(0, 0, tiny.ids(1, 3)[0].numpy(), 2, 0)],
            sampler.Settings(None, None),
            None,
        )
    assert slowly.called


def test_weights_are_gathered_once_where_they_fit_and_a_rank_that_has_ended_does_no_more(on_ranks):
    def gathers_and_forwards(model, limit):
        before = collectives.calls["all_gather"]
        with patch.object(engine.Engine, "_forward", autospec=True, side_effect=engine.Engine._forward) as forward:
            sw.generate(model, [[5, 6], [7]], max_new_tokens=[limit, 2], stop=[])
        return collectives.calls["all_gather"] - before, forward.call_count

    def main():
        sw.generate(model := laid_out(), [[5]], max_new_tokens=1)
        found = [gathers_and_forwards(model, limit) for limit in (3, 20)]
        with patch.object(budget, "WEIGHTS_SHARE", 0):
            return [*found, gathers_and_forwards(model, 20)]

    assert on_ranks(2, main) == [[(4, 3), (4, 20), (4 * 24, 24)], [(4, 2), (4, 2), (4 * 24, 24)]]


def test_a_stage_goes_on_with_other_samples_while_the_next_one_works(on_ranks):
    def main():
        model, (first, last) = laid_out(layout="pp"), ([], [])
        blocks = list(state_of(model).blocks.values())
        blocks[0].register_forward_pre_hook(lambda *_: first.append(time.time()))
        blocks[-1].register_forward_hook(lambda *_: (time.sleep(0.2 * job.rank()), last.append(time.time()))[1])
        sw.generate(model, [[5], [7]], max_new_tokens=2, stop=[])
        return first[1:], last[1:]  # after the forward that measures the cache

    (begun, _), (_, ended) = on_ranks(2, main)
    assert len(begun) == 4 and begun[1] < ended[0] < begun[2]


@pytest.mark.parametrize(
    ("layout", "options"), [("tp", {}), ("fsdp", {"packed": "nf4"}), ("pp", {"cpu_offload": True})]
)
@pytest.mark.sample(1)
def test_adapters_and_packed_weights_give_the_logprobs_that_training_sees(
    on_ranks, folder_of, tmp_path, layout, options
):
    folder = folder_of("qwen3", hidden_size=64, intermediate_size=64)
    adapters.make(oracle.load(folder), tmp_path, lora_dropout=0.5)

    def main():
        model = sw.load(folder, layout, "float32", adapter=tmp_path, **options).train()
        found = sampled(model)[0]
        assert all(module.training for module in model.modules())
        for prompt, (one, _) in zip(prompts(), found, strict=True):
            with torch.no_grad():
                table = sw.token_logprobs(
                    model.eval(), {"input_ids": torch.tensor([prompt + one.token_ids])}, temperature=0.8
                )
            assert_close(one.logprobs, table[0, len(prompt) :], "log-probabilities")
        sw.forward_backward(model, tiny.plain())
        return found

    found = on_ranks(2, main)[0]
    if "packed" not in options:
        assert_logprobs(peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path).eval(), prompts(), found, 0.8)


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_offloaded_weights_give_the_same_samples(on_ranks, folder_of, offload):
    found = on_ranks(
        2,
        lambda folder: tokens_of(sampled(sw.load(folder, "fsdp", "float32", trainable=False, offload=offload))[0]),
        folder_of(),
    )
    assert found == [on_one_device("llama")] * 2


def test_samples_follow_the_weights_from_step_to_step(on_ranks):
    def main():
        model, reference, batch = laid_out("qwen3"), model_of("qwen3"), tiny.plain()
        optimizers = [torch.optim.SGD(one.parameters(), 0.5) for one in (model, reference)]
        for _ in range(2):
            assert_logprobs(reference, prompts(), sampled(model)[0], 0.8)
            sw.forward_backward(model, batch)
            reference(**batch, labels=batch["input_ids"]).loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    on_ranks(2, main)


def test_a_sample_depends_on_its_prompt_and_seed_and_not_on_the_batch():
    model, options = laid_out(), {"max_new_tokens": 8, "temperature": 1, "stop": []}
    whole = tokens_of(sw.generate(model, prompts(), n=3, **options))
    assert tokens_of(sw.generate(model, prompts()[4::-1], n=2, batch_size=1, **options)) == [
        x[:2] for x in whole[4::-1]
    ]
    others = tokens_of(sw.generate(model, prompts(), n=3, seed=1, **options))
    assert len({tuple(ids) for samples in whole + others for ids in samples}) == 36


def test_data_ranks_may_each_bring_their_own_prompts(on_ranks):
    def main():
        model, mine = laid_out(), slice(2, None) if job.rank() else slice(2)
        options = {"n": 2, "temperature": 0.8, "stop": range(0, tiny.VOCABULARY, 15), "max_new_tokens": LIMITS[mine]}
        with pytest.raises(sw.ShardwrightError, match=r"different prompts on different ranks; .*local=True"):
            sw.generate(model, prompts()[mine], **options)
        with pytest.raises(sw.ShardwrightError, match="different options on different ranks"):
            sw.generate(model, prompts()[mine], **options, local=True, seed=job.rank())
        assert len(sw.generate(model, [[5]] * job.rank(), max_new_tokens=1, local=True)) == job.rank()
        return tokens_of(sw.generate(model, prompts()[mine], **options, local=True))

    first, second = on_ranks(2, main)
    assert first + second == on_one_device("llama")


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_cache_that_runs_out_gives_the_same_samples_within_its_budget(family):
    model, options, made = laid_out(family), {"n": 4, "max_new_tokens": 30, "stop": []}, []
    with small(4, 24), patch.object(engine.Engine, "run", autospec=True, side_effect=engine.Engine.run) as run:
        expected = tokens_of(sampled(model, **options)[0])
        sizes = sampler._footprints[state_of(model)]
        allowed = 130 * sizes.token_bytes + 14 * sizes.slot_bytes
        with patch.object(caching.Cache, "clear", lambda self: made.extend(self._tensors.values())):
            assert tokens_of(sampled(model, **options, cache_memory=allowed)[0]) == expected
        with pytest.raises(sw.ShardwrightError, match=r"need a cache of .*raise cache_memory"):
            sampled(model, **options, cache_memory=allowed // 4)
    roomy, tight = (call.args[1].preemptions for call in run.call_args_list)
    assert roomy == 0 and (tight or sizes.slot_bytes), "a hybrid runs out of slots first"
    assert 0.7 * allowed < sum(x.nbytes for x in made) <= allowed


def test_an_answer_that_might_outgrow_the_free_memory_is_still_written():
    with patch.object(budget, "free_bytes", return_value=10**6):
        (one,), (other,) = sw.generate(laid_out(), [[5], [7]], max_new_tokens=[10**6, 3], stop=range(tiny.VOCABULARY))
    assert_logprobs(model_of("llama"), [[5], [7]], [[one], [other]])


def test_a_stop_string_is_found_after_a_character_of_several_byte_tokens():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({f"<0x{x:02X}>": x for x in range(256)}, [], byte_fallback=True))
    core.decoder, one = tokenizers.decoders.ByteFallback(), sw.Completion()
    stops = sampler.Stops(frozenset(), ("\n",), core)
    assert [stops.add(one, byte, 0.0, 9) for byte in "a🐋\n".encode()] == [False] * 5 + [True]


def test_memory_is_flat_in_the_prompts_and_all_of_it_is_freed():
    model, ids, options = laid_out(), tiny.ids(40, 70), {"max_new_tokens": 3, "batch_size": 4}
    sw.generate(model, ids[:1], **options)
    few, many = (peak_above_start(lambda rows=rows: sw.generate(model, rows, **options)) for rows in (ids[:4], ids))
    assert many < 1.1 * few
    with torch.profiler.profile(profile_memory=True) as profile:
        sw.generate(model, ids[:4], **options)
    assert sum(event.self_cpu_memory_usage for event in profile.events()) == 0


def test_layers_that_share_keys_and_values_keep_them_once():
    sw.generate(model := laid_out("gemma4_text"), [[5]], max_new_tokens=1)
    owners = sampler._footprints[state_of(model)].borrowed
    assert len(owners) - len(set(owners.values())) == model.config.num_kv_shared_layers > 0


def test_bfloat16_is_as_near_to_float32_as_transformers_own():
    reference = model_of("llama")
    found = sampled(sw.parallelize(copy.deepcopy(reference), "fsdp", "bfloat16"), n=8)[0]
    halved, ours, theirs = copy.deepcopy(reference).bfloat16(), [], []
    for prompt, one in ((prompt, one) for prompt, samples in zip(prompts(), found, strict=True) for one in samples):
        truth, plain = (
            generating.plain_logprobs(model, prompt, one.token_ids, 0.8)[range(len(one.token_ids)), one.token_ids]
            for model in (reference, halved)
        )
        ours.append(torch.tensor(one.logprobs) - truth)
        theirs.append(plain - truth)
    assert torch.cat(ours).norm() < 1.2 * torch.cat(theirs).norm()


def test_prompts_may_be_what_a_tokenizer_gives_and_stops_may_be_strings(tmp_path):
    tokenizer = templates.tokenizer_for(None, "")
    for part in (tiny.model(vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path)
    model, ids = sw.load(tmp_path, dtype="float32"), tokenizer("Why?").input_ids
    padded = {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * len(ids)}
    forms = [ids, torch.tensor(ids).to(torch.uint16), tokenizer("Why?"), tokenizer("Why?", return_tensors="pt"), padded]
    (whole,), *others = tokens_of(sw.generate(model, forms, max_new_tokens=40, stop=[]))
    assert others == [[whole]] * 4
    end = next(
        i
        for i in range(3, 40)
        if (x := tokenizer.decode(whole[i - 2 : i])).isascii() and x not in tokenizer.decode(whole[: i - 1])
    )
    ((one,),) = sw.generate(model, [ids], max_new_tokens=40, stop=tokenizer.decode(whole[end - 2 : end]))
    assert (one.token_ids, one.finish_reason) == (whole[:end], "stop")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompts": "Why?"}, "must be a list"),
        ({"prompts": ["Why?"]}, "prompt 0 is not the token ids of one prompt"),
        ({"prompts": [5, 6]}, "prompt 0 is not the token ids of one prompt"),
        ({"prompts": [[5], []]}, "prompt 1 has no tokens"),
        ({"prompts": [[5, 131]]}, "has the token 131"),
        ({"prompts": [{"input_ids": [5], "pixel_values": torch.ones(1)}]}, "pixel_values"),
        ({"max_new_tokens": [1, 2]}, "one for each of the 1 prompts"),
        ({"max_new_tokens": 0}, "a whole number above 0"),
        ({"max_new_tokens": 1024}, "has 1024 positions"),
        ({"n": 0}, "^n is 0"),
        ({"top_p": 1.5}, "^top_p is 1.5"),
        ({"temperature": float("nan")}, "^temperature is nan"),
        ({"stop": [1.5]}, "give token ids"),
        ({"stop": "."}, "pass tokenizer="),
        ({"cache_memory": "lots"}, "not a size"),
    ],
)
def test_a_mistake_is_refused_by_name(given, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        sw.generate(laid_out("gpt2"), **{"prompts": [[5]], "max_new_tokens": 2} | given)


@pytest.mark.parametrize("layout", ["ddp", "pp"])
def test_logits_that_are_not_finite_are_an_error_on_every_rank(on_ranks, layout):
    def main():
        broken = model_of("mistral")
        broken.model.embed_tokens.weight.data[7] = torch.nan
        with pytest.raises(sw.ShardwrightError, match="not finite for prompt 1;"):
            sw.generate(sw.parallelize(broken, layout), [[5], [7]], max_new_tokens=[1, 9], temperature=1)

    on_ranks(2, main)
