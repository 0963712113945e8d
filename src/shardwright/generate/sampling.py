"""Answers a batch of prompts by the model's own `generate`, each as it would be answered alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList, StopStringCriteria, TextStreamer

from shardwright.config.inference import SamplingOptions
from shardwright.models.blueprint import stop_tokens
from shardwright.parallel.sequence import rotary
from shardwright.runtime.comm import job
from shardwright.runtime.logs import log

# Of a model's generation config, the entries that shape its distribution or end its answers. No others are followed.
CUTS = ("top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
RULES = (
    *"repetition_penalty no_repeat_ngram_size min_new_tokens min_length stop_strings bad_words_ids".split(),
    *"sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id".split(),
    "exponential_decay_length_penalty",
)
# These look at a row's padding too.
PADDING_MATTERS = ("no_repeat_ngram_size", "min_length", "bad_words_ids", "sequence_bias", "forced_bos_token_id")


class Sampler:
    """Answers prompts with a laid-out model. With `samples_apart`, each data rank draws its own tokens."""

    def __init__(self, model: Any, tokenizer: Any, sampling: SamplingOptions, samples_apart: bool = False) -> None:
        self._samples_apart = samples_apart
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        own, self._stops = copy.deepcopy(model.generation_config), stop_tokens(model.generation_config)
        names = (*RULES, *(CUTS if sampling.temperature else ()))
        self._options = {name: value for name in names if (value := getattr(own, name, None)) is not None}
        if self._options:
            said = ", ".join(f"{name} {value}" for name, value in self._options.items())
            log.info(f"as the model's generation config says: {said}")
        strings = self._options.pop("stop_strings", None)
        self._at_string = StopStringCriteria(tokenizer, strings) if strings else None
        if sampling.temperature:  # transformers would otherwise keep only the 50 likeliest tokens
            self._options = {"top_k": 0} | self._options | {"temperature": sampling.temperature}
        model.generation_config = type(own)(eos_token_id=own.eos_token_id, bos_token_id=own.bos_token_id)
        if getattr(text := model.config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False
        self._unscaled = rotary.unscaled_length(model)

    def may_share_a_batch(self, prompt: list[int]) -> bool:
        """Returns whether a prompt's answer stays the same in a batch with any other prompts that may."""
        fits = self._unscaled is None or len(prompt) + self._sampling.max_new_tokens <= self._unscaled
        return fits and not any(self._options.get(name) for name in PADDING_MATTERS)

    def answer(self, prompts: list[list[int]], write: Callable[[str], None] | None = None) -> list[list[int]]:
        """Returns the tokens of each answer, through its stop. `write` gets the text of a single answer as it comes."""
        width, device = max(map(len, prompts)), job.join().device
        ends = _Ends(self._stops, self._at_string)
        output = self._model.generate(
            # A row is padded with a token of its own, so a penalty on repeats finds none that it would not alone.
            torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts], device=device),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
            max_new_tokens=self._sampling.max_new_tokens,
            pad_token_id=next(iter(self._stops), 0),
            use_cache=True,
            do_sample=bool(self._sampling.temperature),
            stopping_criteria=StoppingCriteriaList([ends]),
            streamer=write and _Streamer(self._tokenizer, self._stops, write),
            samples_apart=self._samples_apart,
            **self._options,
        )
        return [row[:count] for row, count in zip(output[:, width:].tolist(), ends.counts(), strict=True)]

    def text(self, answer: list[int]) -> str:
        """Decodes an answer.

        Special tokens stay, since they may mark a call or reasoning. Only the stop goes.
        """
        return self._tokenizer.decode(answer[:-1] if answer[-1:] and answer[-1] in self._stops else answer)


class _Ends(StoppingCriteria):
    """Stops rows at a stop token or string, and keeps how many tokens each had then."""

    def __init__(self, stops: tuple[int, ...], at_string: Any) -> None:
        self._stops, self._at_string = stops, at_string
        self._going: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        ended = ~self._going[-1] if self._going else torch.zeros_like(input_ids[:, -1], dtype=torch.bool)
        for stop in self._stops:
            ended |= input_ids[:, -1] == stop
        if self._at_string is not None:
            ended |= self._at_string(input_ids, scores)
        self._going.append(~ended)
        return ended

    def counts(self) -> list[int]:
        return (torch.stack(self._going).sum(0) + 1).clamp(max=len(self._going)).tolist()


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: tuple[int, ...], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._stops, self._write = stops, write

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or int(value[-1]) not in self._stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)
