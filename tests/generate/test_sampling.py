"""Each prompt gets the answer that plain transformers gives it alone, from the model's own distribution."""

import json
from collections import Counter

import peft
import pytest
import torch
from shardwright.generate.sampling import Sampler
from transformers import AutoModelForCausalLM

import shardwright as sw
from shardwright.config.inference import SamplingOptions
from tests.support import adapters, oracle, preferences, templates, tiny
from tests.support.options import evaluate, generate

TOKENIZER = templates.tokenizer_for(None, "<call></call>")
PROMPTS = ["Hi", "Why is that so?", "A whale is a", "Name a fish that lives in the deep sea."]


def model_in(folder, family="llama", generation=(), **config):
    tiny.model(family, vocab_size=len(TOKENIZER), **config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | dict(generation)))
    return folder


def alone(folder, prompt, **options):
    model, ids = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        torch.tensor([TOKENIZER(prompt).input_ids]),
    )
    model.config.output_router_logits = False
    options = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False} | options
    written = model.generate(ids, max_new_tokens=8, tokenizer=TOKENIZER, **options)[0, ids.shape[1] :].tolist()
    return TOKENIZER.decode(written[:-1] if written[-1] == 2 else written)


def answers(folder, temperature=0.0):
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    return generate(folder, prompts=folder / "prompts.txt", max_new_tokens=8, temperature=temperature).texts


ROTARY = {"rope_theta": 1e4, "rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "several sequences": {"generation": {"do_sample": True, "top_k": 1, "num_return_sequences": 2}},
    "a dictionary": {"generation": {"return_dict_in_generate": True, "output_scores": True}},
    "penalties": {"generation": {"repetition_penalty": 3.0}},
    "n-grams": {"generation": {"no_repeat_ngram_size": 2}},
    "routers": {"family": "mixtral"},
    "longrope": {"family": "phi3", "rope_parameters": ROTARY, "original_max_position_embeddings": 24},
    "dynamic": {
        "rope_parameters": {"rope_theta": 1e4, "rope_type": "dynamic", "factor": 8.0},
        "max_position_embeddings": 12,
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_each_prompt_gets_its_own_answer(tmp_path, name):
    folder = model_in(tmp_path, **MODELS[name])
    assert answers(folder, 0.7 * (name == "several sequences")) == [alone(folder, prompt) for prompt in PROMPTS]


def test_stop_strings_end_each_answer_where_transformers_does(tmp_path):
    whole = [alone(model_in(tmp_path), prompt) for prompt in PROMPTS]
    stop = next(letter for text in whole for letter in text[:-2] if letter.isascii() and letter.isprintable())
    folder = model_in(tmp_path, generation={"stop_strings": [stop]})
    assert answers(folder) == [alone(folder, prompt) for prompt in PROMPTS] != whole


def test_quantized_activations_and_a_quantized_cache_give_transformers_answers(tmp_path):
    source = model_in(tmp_path / "source", "mistral", hidden_size=64, head_dim=16, intermediate_size=64)
    options = {"scheme": "FP8_DYNAMIC", "method": "rtn", "kv_cache": "fp8", "samples": 2, "length": 16}
    sw.quantize(source, "random", out=(folder := tmp_path / "fp8"), **options)
    assert answers(folder) == [alone(folder, prompt) for prompt in PROMPTS]
    ids = tiny.ids(1, 9)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
        torch.testing.assert_close(sw.load(folder, dtype="float32", trainable=False)(ids).logits, expected)


@pytest.mark.parametrize("generation", [{}, {"do_sample": True, "top_k": 5}])
def test_samples_follow_the_whole_distribution_unless_the_generation_config_cuts_it(tmp_path, generation):
    folder, ids = model_in(tmp_path, generation=generation), TOKENIZER("Hi").input_ids
    chances = oracle.load(folder)(torch.tensor([ids])).logits[0, -1].detach().softmax(0)
    torch.manual_seed(0)
    sampler = Sampler(sw.load(folder), TOKENIZER, SamplingOptions(max_new_tokens=1, temperature=1))
    drawn = Counter(x[0] for x in sampler.answer([ids] * 2000))
    top = chances.topk(generation.get("top_k", 50))
    share = sum(drawn[token] for token in top.indices.tolist()) / 2000
    assert share == pytest.approx(1 if generation else float(top.values.sum()), abs=0.04)


def test_special_tokens_stay_in_the_answer_and_only_the_stop_goes(tmp_path):
    tokens = TOKENIZER("?<call>a</call></s>").input_ids
    model = tiny.model("mistral", vocab_size=len(TOKENIZER), num_hidden_layers=1, eos_token_id=tokens[-1])
    for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data.zero_()
    model.lm_head.weight.data[tokens[1:]] = 50 * model.model.embed_tokens.weight.data[tokens[:-1]]
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path)
    streamed = []
    report = generate(tmp_path, streamed.append, prompt="?", max_new_tokens=9)
    assert (*report.texts, "".join(streamed), report.tokens) == ("<call>a</call>", "<call>a</call>", 4)


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_transformers_continuous_batching_is_refused(on_ranks, folder_of, layout):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match="continuous batching"):
            sw.load(folder, layout).generate_batch([[5, 6, 7]])

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_the_divergence_of_an_adapter_on_the_head_is_pefts(on_ranks, folder_of, tmp_path, layout):
    base, ids = folder_of("mistral"), tiny.ids(1, 12)
    adapters.make(oracle.load(base), tmp_path / "adapter", target_modules=["lm_head"])
    file = preferences.written(tmp_path / "rows.jsonl", [{"input_ids": ids[0].tolist()}])
    models = oracle.load(base), peft.PeftModel.from_pretrained(oracle.load(base), tmp_path / "adapter")
    p, q = (model(ids).logits[0, :-1].detach().log_softmax(-1) for model in models)
    found = on_ranks(2, evaluate, tmp_path / "adapter", file, layout=layout, length=16, against=base)[0].kl
    assert found == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-4)
    assert found > 1e-3
