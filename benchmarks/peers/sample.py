"""python sample.py WAY MODEL WORK.json: times one way of sampling, after a short warm-up, and prints JSON.

Each prompt has a limit of its own and no stop token, so every way writes the same count of tokens.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
DTYPE = "float32" if DEVICE.type == "cpu" else "bfloat16"


def ours(model, layout):
    import shardwright as sw

    laid_out = sw.load(model, layout, DTYPE)

    def sample(prompts, limits, n):
        found = sw.generate(laid_out, prompts, n=n, max_new_tokens=limits, temperature=1, stop=[])
        return sum(len(one.token_ids) for samples in found for one in samples)

    return sample


def _plain(model):
    import onednn
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE)
    loaded.generation_config.eos_token_id = None
    onednn.SMALLEST = 0  # as ours, when it decodes
    return loaded


def generate(model):
    loaded = _plain(model)

    def sample(prompts, limits, n):
        ids, ends = (
            torch.tensor(prompts).to(DEVICE),
            torch.tensor(limits).repeat_interleave(n).to(DEVICE) + len(prompts[0]),
        )
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": n, "max_new_tokens": max(limits)}
        loaded.generate(ids, stopping_criteria=[lambda ids, _, **__: ids.shape[1] >= ends], **options)
        return n * sum(limits)

    return sample


def continuous(model, **tuning):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    loaded, drawing = _plain(model), GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)

    def sample(prompts, limits, n):
        drawing.num_return_sequences, config = n, ContinuousBatchingConfig(**tuning)
        with loaded.continuous_batching_context_manager(drawing, continuous_batching_config=config) as manager:
            for prompt, limit in zip(prompts, limits, strict=True):
                manager.add_request(prompt, max_new_tokens=limit)
            return sum(len(manager.get_result(timeout=900).generated_tokens) for _ in range(n * len(prompts)))

    return sample


def vllm(model, **tuning):
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype=DTYPE, skip_tokenizer_init=True, max_model_len=512, **tuning)

    def sample(prompts, limits, n):
        options = {"n": n, "temperature": 1, "ignore_eos": True, "detokenize": False}
        asked = [SamplingParams(max_tokens=limit, **options) for limit in limits]
        engine.reset_prefix_cache()
        found = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], asked, use_tqdm=False)
        return sum(len(one.token_ids) for request in found for one in request.outputs)

    return sample


def peak():
    if DEVICE.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    way, model, work, options = sys.argv[1:]
    sample, report = globals()[way](model, **json.loads(options)), {}
    for name, (prompts, limits, n) in json.loads(Path(work).read_text()).items():
        sample([prompt[::-1] for prompt in prompts[:4]], [3, 4, 5, 6], n)
        began = time.perf_counter()
        tokens = sample(prompts, limits, n)
        report[name] = {"seconds": time.perf_counter() - began, "peak": peak(), "tokens": tokens}
        assert tokens == n * sum(limits), f"{tokens} tokens were written"
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(report))
