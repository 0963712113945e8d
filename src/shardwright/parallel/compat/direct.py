"""The model's own `forward`, `generate` and `save_pretrained`: they give one device's result, or name what does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from shardwright.errors import ShardwrightError
from shardwright.families import towers
from shardwright.families.context import ForwardContext, Mode, current
from shardwright.families.hooks import change_output
from shardwright.parallel.compat import guards
from shardwright.parallel.fsdp.shard import HEAD, refuse_alone, unsharded
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices, seeds
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.patching import wrap_forward


def install(state: ParallelState) -> None:
    """Wraps the model's own `forward` and `generate` so that they work under its layout, and refuses what cannot."""
    model, mesh = state.spec.model, state.mesh

    def laid_out_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if state.context is not None:
            return forward(*args, **kwargs)
        seeing = _with_towers(state, "model(...)", kwargs)
        if state.is_split and current().spec is not state.spec:  # `generate` has compared its prompts already
            _are_same(state, "model(...)", args, kwargs)
        if mesh.world.size > 1 and torch.is_grad_enabled() and any(w.parameter.requires_grad for w in state.params):
            raise ShardwrightError(
                f"model(...) would give wrong gradients under {mesh.layout}; train with sw.forward_backward, "
                "sw.token_logprobs or sw.Trainer, or use sw.logits or torch.no_grad()"
            )

        if state.activity.checkpoints_blocks and model.training and torch.is_grad_enabled():
            kwargs.setdefault("use_cache", False)  # as in transformers: a block that fills a cache cannot be run again

        def run_head(project: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            with unsharded(context, HEAD) as outputs:
                outputs.append(project(hidden))
            return outputs[0]

        with (
            seeing,
            state.forward(_mode(args, kwargs)) as context,
            wrap_forward(state.spec.head, run_head),
            change_output(state.spec.head, state.head.gathered, first=True),
        ):
            return forward(*args, **kwargs)

    def laid_out_generate(generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        seeing, seed = _with_towers(state, "model.generate", kwargs), None
        if state.is_split:
            # Ranks that work on one sequence must sample the same tokens.
            are_same = _are_same(state, "model.generate", args, kwargs, by_data_rank=True)
            seed = control.gather("model.generate", seeds.draw())[0]
            if not are_same:  # a rank that has finished goes on lending its weights
                seed, kwargs = seeds.derive(seed, mesh.data.index), kwargs | {"synced_gpus": True}
        keeps_weights = state.options.zero == 2 and not state.options.cpu_offload
        with (
            seeing,
            seeds.seeded(seed, mesh.device),
            ForwardContext(Mode.PREFILL, state.spec).entered(),
            state.units.accumulating(2) if keeps_weights else nullcontext(),
        ):
            return generate(*args, **kwargs)

    if state.is_split or state.options.offload or state.options.cpu_offload:
        refuse = guards.refusal(
            "transformers' continuous batching runs the model in a thread of its own, which a laid-out model does not "
            "support; call sw.generate, or run `shardwright generate --prompts FILE`"
        )
        model.generate_batch = model.init_continuous_batching = model.continuous_batching_context_manager = refuse
    if state.options.offload or state.options.cpu_offload:
        report_device(model, mesh.device)
    guards.install(state)
    wrap_forward(model, laid_out_forward)
    if hasattr(model, "generate"):
        model.generate = wraps(model.generate)(partial(laid_out_generate, model.generate))
    if state.is_split:
        model.save_pretrained = guards.refusal(
            f"no rank holds the whole model under {mesh.layout}; call sw.save(model, path) on every rank"
        )
        for part in (model.base_model, state.spec.embedding):
            if part is not model:
                part.register_forward_pre_hook(partial(refuse_alone, state), prepend=True)


def _with_towers(state: ParallelState, call: str, kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    """The model's own code can take media only if the model holds its towers. Ranks may differ in having some."""
    if state.spec.towers and (name := towers.media_in(kwargs)):
        raise ShardwrightError(
            f"{call} was given {name}, and the model's towers are set aside; use sw.logits, sw.generate or "
            "sw.forward_backward, or load it with train_towers=True"
        )
    return state.towers.whole() if state.towers.held and current().spec is not state.spec else nullcontext()


def _mode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mode:
    has_cache = any(isinstance(x, Cache) for x in kwargs.values())
    return Mode.DECODE if has_cache and all(x.shape[1:2] == (1,) for x in _inputs(args, kwargs)) else Mode.PREFILL


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [x for x in (*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))) if isinstance(x, Tensor)]


def report_device(model: Any, device: torch.device) -> None:
    """Makes `model.device` the one that it computes on, which is where `generate` and users put its inputs.

    transformers takes it from the first parameter, in a property that only a subclass can override.
    """
    if devices.is_accelerator(device):
        model.__class__, model._compute_device = _with_device(model.__class__), device


@cache
def _with_device(kind: Any) -> type:
    def device(model: Any) -> torch.device:
        return vars(model).get("_compute_device") or kind.device.fget(model)

    # transformers looks a class up by these names, and writes them into saved configs.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), names | {"device": property(device)})


def guard_peft(state: ParallelState, wrapper: Any) -> None:
    """Makes the methods of a peft model raise that would merge or save only this rank's shards."""
    refuse = guards.refusal(
        f"peft cannot do that under {state.mesh.layout}; call sw.save(model, path) on every rank, "
        "with merge=True for a merged model"
    )
    wrapper.merge_and_unload = wrapper.unload = refuse
    if state.is_split:
        wrapper.merge_adapter = wrapper.save_pretrained = refuse


def _are_same(
    state: ParallelState, call: str, args: tuple[Any, ...], kwargs: dict[str, Any], by_data_rank: bool = False
) -> bool:
    """Whether all ranks were given the same inputs. They must be, unless each data rank may have its own."""
    if state.mesh.pipeline.size > 1:
        raise ShardwrightError(
            "model(...) and generate do not run under pp; use sw.logits, sw.generate, sw.forward_backward or sw.Trainer"
        )
    given = [(list(x.shape), float(x.detach().double().cumsum(-1).sum())) for x in _inputs(args, kwargs)]
    every = control.gather(call, (state.mesh.data.index * by_data_rank, given, collectives.unfinished()))
    collectives.settle([unfinished for _, _, unfinished in every])
    firsts = {owner: theirs for owner, theirs, _ in every}
    if any(theirs != firsts[owner] for owner, theirs, _ in every):
        way_out = "give ranks with one sw.data_rank the same" if by_data_rank else "give all ranks the same"
        training = ", or train with sw.Trainer or sw.forward_backward" if torch.is_grad_enabled() else ""
        raise ShardwrightError(
            f"{call} was given different inputs on different ranks; {way_out}{'' if by_data_rank else training}"
        )
    return all(theirs == given for _, theirs, _ in every)
