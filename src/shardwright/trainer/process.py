"""Makes transformers' training loop behave as a single process on every rank.

All ranks then see the same batches, and the layout splits them.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import RandomSampler, Sampler

from shardwright.errors import ShardwrightError
from shardwright.parallel.compat import guards
from shardwright.runtime.comm import control, job

# Arguments that would make a run differ from the stock one's, or whose job the layout does.
REFUSED = {
    **dict.fromkeys(("fsdp", "deepspeed", "parallelism_config"), "the layout that sw.load takes does that"),
    **dict.fromkeys(("fp16", "fp16_full_eval"), "we lack loss scaling, so use bfloat16"),
    "bf16_full_eval": "the compute type is the one that sw.load takes",
    "torch_compile": "sw.load takes compile=True",
    "use_liger_kernel": "our loss never holds whole logits either",
    "label_smoothing_factor": "we lack label smoothing",
    "neftune_noise_alpha": "its noise depends on a batch's padding, which we remove",
    "auto_find_batch_size": "ranks cannot retry alone, and `shardwright plan` says what fits",
    "save_on_each_node": "rank 0 writes the model",
}


def arguments(args: Any) -> Any:
    """Returns a copy of `TrainingArguments` that describes a single process, or refuses those that we do not support.

    The copy keeps the real rank, so that only rank 0 logs and writes.
    """
    if name := next((kind.__name__ for kind in type(args).__mro__ if kind.__module__.startswith("trl.")), None):
        raise ShardwrightError(
            f"sw.Trainer is transformers' Trainer, and would ignore what TRL's {name} adds; give it TrainingArguments, "
            f"or {guards.trl_advice(name)}"
        )
    for name, way_out in REFUSED.items():
        if getattr(args, name, None):
            raise ShardwrightError(f"sw.Trainer does not take {name}; leave it out: {way_out}")
    if args.save_only_model and args.load_best_model_at_end:
        raise ShardwrightError("load_best_model_at_end reads a whole checkpoint; leave out save_only_model")
    args, device = copy.copy(args), job.join().device
    args.distributed_state = SimpleNamespace(
        distributed_type=DistributedType.NO,
        num_processes=1,
        process_index=job.rank(),
        local_process_index=int(os.environ.get("LOCAL_RANK", job.rank())),
        device=device,
    )
    vars(args).update(_setup_devices=device, _n_gpu=int(device.type != "cpu"))
    args.dataloader_pin_memory = False  # a step takes its batch apart on the host
    return args


def shortened(sampler: Any, count: int) -> Any:
    """Returns a sampler of the first `count` rows of `sampler`.

    A RandomSampler stays one, because accelerate decides by the class whether to seed it.
    """
    if count in (0, len(sampler)):
        return sampler
    if type(sampler) is RandomSampler:
        return RandomSampler(sampler.data_source, num_samples=count, generator=sampler.generator)
    return _First(sampler, count)


class _First(Sampler[int]):
    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return islice(self._sampler, self._count)


class OneProcess(Accelerator):
    """An `Accelerator` that acts as a single process: it wraps no model, shards no data and gathers nothing."""

    distributed_type, num_processes, use_distributed = DistributedType.NO, 1, False

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return job.join().device

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0 of the real job."""
        return job.rank() == 0

    def wait_for_everyone(self) -> None:
        """Waits for all ranks of the real job."""
        control.gather("wait_for_everyone", None, patient=True)

    def _unchanged(self, given: Any, *args: Any, **kwargs: Any) -> Any:
        return given

    prepare_model = prepare_optimizer = gather = pad_across_processes = _unchanged

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Returns the data without gathering, because every rank already has the whole batch's."""
        return super().gather_for_metrics(input_data)

    def no_sync(self, model: Any) -> Any:
        """Does nothing, because there is no DDP wrapper whose all-reduce could be skipped."""
        return nullcontext()

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Prepares a data loader that yields the same batches on every rank."""
        if isinstance(start := data_loader.worker_init_fn, partial) and "rank" in start.keywords:
            data_loader.worker_init_fn = partial(start, rank=0)  # workers draw the same numbers on all ranks
        return prepare_data_loader(
            data_loader,
            num_processes=1,
            process_index=0,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
        )
