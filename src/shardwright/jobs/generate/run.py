"""Reads the prompts, samples their answers, and gathers those on rank 0 as they end."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from shardwright.config import layout as layouts
from shardwright.config.inference import GenerateOptions
from shardwright.data.prompts import Prompter
from shardwright.errors import ShardwrightError
from shardwright.families.spec import ModelSpec, position_limit
from shardwright.generate import budget, requests, sampler
from shardwright.generate.requests import NOT_FINITE, Completion, Request
from shardwright.jobs.generate import output, settings
from shardwright.jobs.generate.output import Answers, Output
from shardwright.jobs.generate.text import Decoder, Stream
from shardwright.models import inference
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.parallelize import verify_layout
from shardwright.parallel.state import state_of
from shardwright.runtime import devices, paths, seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.comm.mailbox import Mailbox
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, silent

CALL = "generate"


@dataclass(frozen=True)
class Report:
    """The answers, and how many tokens they have in all."""

    texts: list[str]  # the samples of each prompt in turn
    finish_reasons: list[str]
    tokens: int


@dataclass
class _Prompts:
    ids: list[np.ndarray] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)  # for --out


def generate(
    options: GenerateOptions, progress: Progress = silent, write: Callable[[str], None] | None = None
) -> Report:
    """Answers `--prompt` or each of `--prompts`. `write` gets the text of a single answer as it comes."""
    blueprint, prompts = Blueprint.of(options), _Prompts()
    blueprint.verify_language_model("generate")
    tokenizer = blueprint.tokenizer()
    processing = blueprint.reading(None, True).with_images(options.max_pixels, options.fetch_images).images
    prompter = Prompter(tokenizer, options.raw, processing)
    ids = control.from_first(CALL, lambda: _read(options, prompter, blueprint, prompts))
    generation = blueprint.generation or GenerationConfig.from_model_config(blueprint.config)
    if followed := settings.followed(generation, options):
        log.info(f"as the model's generation config says: {', '.join(f'{k} {v}' for k, v in followed.items())}")
    if options.samples > 1 and not options.temperature:
        log.warning("the --samples of a prompt will all be its likeliest answer; for others, give a --temperature")
    chosen = settings.settings(generation, options, tokenizer)
    rules = sorted(followed.items()), sorted(chosen.stops.tokens)
    decoder = Decoder(chosen.stops, tuple(options.stop or ()))
    with ExitStack() as stack:
        collector = _Collector(options.samples, prompts.places, progress)
        if options.out is not None:
            control.from_first(CALL, lambda: collector.resume(stack, _output(options, blueprint, prompts, rules)))
        done, mail = control.from_first(CALL, lambda: set(collector.answers)), Mailbox()
        layout = _layout(options, blueprint, len(ids) * options.samples)
        state = state_of(inference.load(blueprint, replace(options, layout=layout)))
        stream = Stream(decoder, write) if write and job.rank() == 0 else None

        def take() -> None:
            collector.take(mail.arrived())

        def listen(request: Request, completion: Completion) -> None:
            if stream:
                stream.update(completion)
            if reason := completion.finish_reason:
                mail.send((request.index, request.number, decoder.text(completion), reason, len(completion.token_ids)))
                completion.token_ids, completion.logprobs = [], []  # the call holds it to its end
            take()

        every = requests.for_prompts(ids, [options.max_new_tokens] * len(ids), options.samples, options.seed)
        sampler.sample(state, [request for request in every if request.index not in done], chosen, listen, take)
        collector.take(mail.close())
        if write and job.rank() == 0 and done:
            write(collector.answers[0].texts[0])
        return control.from_first(CALL, collector.report)


def _read(options: GenerateOptions, prompter: Prompter, blueprint: Blueprint, found: _Prompts) -> list[np.ndarray]:
    """Fills `found`, and returns the tokens. A prompt that leaves no room for its answer is refused."""
    rows: Iterable[tuple[str, Any, np.ndarray]]
    if options.prompt is None:
        rows = ((f"the prompt at {place}", row, ids) for place, row, ids in prompter.read(str(options.prompts)))
    else:
        try:
            asked = {"prompt": options.prompt, "images": options.image} if options.image else options.prompt
            rows = [("the prompt", asked, prompter.ids(asked))]
        except ShardwrightError as error:
            raise ShardwrightError(f"--prompt: {error}") from None
    limit, vocabulary = position_limit(blueprint.config), blueprint.config.get_text_config().vocab_size
    for what, row, ids in rows:
        requests.verify_room(what, len(ids), options.max_new_tokens, limit, "--max-new-tokens")
        requests.verify_tokens(ids, what, vocabulary)
        found.ids.append(ids)
        found.places.append(what)
        if options.out is not None:
            found.columns.append(output.columns_of(what, row))
    return found.ids


def _layout(options: GenerateOptions, blueprint: Blueprint, answers: int) -> str:
    """Resolves "auto". Replicas exchange nothing, but only tp divides the work on one token."""
    if not layouts.is_auto(options.layout) or job.size() == 1:
        return "fsdp" if layouts.is_auto(options.layout) else options.layout
    device, spec = job.join().device, ModelSpec.of(blueprint.build(torch.float32))
    usual = devices.fast_dtype(device) if devices.is_accelerator(device) else torch.float32
    size = sum(p.numel() for p in spec.model.parameters()) * (devices.parse_dtype(options.dtype) or usual).itemsize
    fits = all(control.gather(CALL, size <= budget.WEIGHTS_SHARE * budget.free_bytes(device, CALL)))
    chosen = "ddp" if fits and answers >= job.size() and not options.offload else "tp"
    try:
        verify_layout(spec, layouts.parse(chosen, job.size()))
    except ShardwrightError:
        chosen = "fsdp"
    log.info(f"auto chose {chosen}")
    return chosen


def _output(options: GenerateOptions, blueprint: Blueprint, prompts: _Prompts, rules: object) -> Output:
    source, adapter = blueprint.source, blueprint.adapter
    files = [*source.weight_files(), source.folder / source.config_name]
    files += [adapter.file, adapter.source.folder / "adapter_config.json"] if adapter else []
    names = "max_new_tokens samples temperature top_k top_p min_p stop seed dtype".split()
    run = output.files_digest(files), [str(getattr(options, name)) for name in names], rules
    rows = zip(map(requests.digest, prompts.ids), map(output.as_json, prompts.columns), strict=True)
    digests = [f"{seeds.derive(run, row):014x}" for row in rows]
    return Output(paths.given(str(options.out)), prompts.columns, digests)


class _Collector:
    """On rank 0, puts each prompt's samples together, and writes them."""

    def __init__(self, samples: int, places: list[str], progress: Progress) -> None:
        self._samples, self._places, self._progress = samples, places, progress
        self._begun: dict[int, list[tuple[int, str, str, int]]] = defaultdict(list)
        self._output: Output | None = None
        self.answers: dict[int, Answers] = {}

    def resume(self, stack: ExitStack, file: Output) -> None:
        stack.enter_context(file.opened())
        self._output, self.answers = file, file.done
        if file.done:
            log.info(f"--out has the answers to {len(file.done):,} of the {len(self._places):,} prompts already")

    def take(self, messages: Iterable[Any]) -> None:
        for index, *sample in messages:
            self._begun[index].append(tuple(sample))
            if len(self._begun[index]) == self._samples:
                _, texts, reasons, counts = zip(*sorted(self._begun.pop(index)), strict=True)
                self.answers[index] = Answers(list(texts), list(reasons), sum(counts))
                if self._output and NOT_FINITE not in reasons:
                    self._output.add(index, self.answers[index])
                if len(self._places) > 1:
                    self._progress(len(self.answers), len(self._places), "")

    def report(self) -> Report:
        every = [self.answers[index] for index in range(len(self._places))]
        sampler.verify_finite(x for x, one in zip(self._places, every, strict=True) if NOT_FINITE in one.finish_reasons)
        if self._output:
            self._output.sort()
        texts, reasons = [x for one in every for x in one.texts], [x for one in every for x in one.finish_reasons]
        return Report(texts, reasons, sum(one.tokens for one in every))
