"""The step, the evaluation and the optimizer of `sw.Trainer`."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families import classifier
from shardwright.families.internals import CausalLMOutput
from shardwright.models import saving
from shardwright.parallel.compat import guards
from shardwright.parallel.state import state_of
from shardwright.runtime import devices, paths
from shardwright.runtime.logs import log
from shardwright.runtime.patching import replace_attributes
from shardwright.step import classification, optimizers, scoring, training
from shardwright.step.batch import IGNORED, Batch
from shardwright.trainer import process
from shardwright.trainer.checkpoints import Checkpointing

EIGHT_BIT = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


class Trainer(Checkpointing):
    """transformers' `Trainer`, for a model from `sw.load` or `sw.parallelize`.

    The arguments mean what they do under torchrun with one process for each data rank. So a step has
    `per_device_train_batch_size * gradient_accumulation_steps` rows for each data rank, and no rank runs more than
    `per_device_train_batch_size` of them at once.
    """

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        if model is not None:
            state_of(model)
        super().__init__(model, process.arguments(args or transformers.TrainingArguments()), *more, **options)
        state = state_of(self.model)
        if self.compute_loss_func is not None:
            raise ShardwrightError(
                "compute_loss_func takes whole logits, which no rank holds; override compute_loss with a loss of "
                "sw.token_logprobs(model, inputs)"
            )
        if self.args.bf16 and state.options.dtype != torch.bfloat16:
            raise ShardwrightError(
                f"bf16 is set, and the model computes in {devices.dtype_name(state.options.dtype)}; "
                'load it with dtype="bfloat16", or leave bf16 out'
            )
        if state.head.pools:  # a classifier's loss is its batch's mean, whatever count it is given
            self.model_accepts_loss_kwargs = False
        self._pending: list[Batch] = []
        self._wants_logits, self._has_warned = True, False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains as transformers' `Trainer.train` does.

        Every rank runs the loop of one process, so there a step has the batches of all the data ranks.
        """
        saving.verify_room(self.model, paths.given(self.args.output_dir))
        batches = self.args.gradient_accumulation_steps * state_of(self.model).mesh.data.size
        with replace_attributes(self.args, gradient_accumulation_steps=batches):
            return super().train(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        """`dataloader_drop_last` drops the rows that do not give every data rank a whole batch."""
        sampler = super()._get_train_sampler(*args, **kwargs)
        if sampler is None or not self.args.dataloader_drop_last:
            return sampler
        rows = self.args.per_device_train_batch_size * state_of(self.model).mesh.data.size
        return process.shortened(sampler, len(sampler) // rows * rows)

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the accelerator act as one process, since the layout does all the communication."""
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = process.OneProcess
        self.gather_function = self.accelerator.gather_for_metrics

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The layout has placed it."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Makes transformers' optimizer, or our 8-bit AdamW in place of one, and refuses one unfit for shards."""
        state, given = state_of(self.model), self.args
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and given.optim in EIGHT_BIT:
            self.optimizer: Any = optimizers.make(state, "adamw8bit", given.learning_rate, given.weight_decay)
            for group in self.optimizer.param_groups:
                group.update(betas=(given.adam_beta1, given.adam_beta2), eps=given.adam_epsilon)
        optimizer = super().create_optimizer(*args, **kwargs)
        if state.is_split:
            guards.verify_optimizer(optimizer)
        return optimizer

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._pending.clear()  # a callback may have stopped the last run within a step
        return super()._inner_training_loop(*args, **kwargs)

    def _read(self, inputs: Any) -> Batch:
        if inputs.get("labels") is None:
            raise ShardwrightError(
                "the batch has no labels; use a collator that adds them, such as DataCollatorForLanguageModeling"
            )
        batch = Batch.read(inputs, state_of(self.model))
        if batch.labels is not None or self._has_warned:
            return batch
        if (torch.as_tensor(inputs["labels"])[:, 1:] != IGNORED).sum() != batch.labelled:
            self._has_warned = True
            log.warning(
                "some labels are on padding or on a document's first token; transformers' Trainer would train on "
                f"them and we do not, so the losses differ until those are {IGNORED}"
            )
        return batch

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Takes one batch, and at a step's last, runs the forward and backward of them all.

        A step's batches wait for its last, and then run as one, so that every rank and stage has work.
        """
        if type(self).compute_loss is not Trainer.compute_loss:
            return super().training_step(model, inputs, num_items_in_batch)
        state = state_of(model.train())
        loss = torch.zeros((), device=state.mesh.device)
        self._pending.append(self._read(inputs))
        if not self.accelerator.sync_gradients:
            return loss
        batches, self._pending = self._pending, []
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        count, size = sum(batch.labelled for batch in batches), max(batch.shape[0] for batch in batches)
        size = 1 if state.mesh.pipeline.size > 1 else size
        # The routers' loss is of one batch, and so is the mean of a model that takes no count.
        if state.routers is None and (num_items_in_batch is not None or len({x.labelled for x in batches}) == 1):
            batches = [Batch.joined(batches)]
        for batch in batches:
            objective = classification.usual(
                state, batch.labelled * len(batches) if num_items_in_batch is None else count
            )
            loss += training.forward_backward(state, batch, size, objective=objective)
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns the model's loss, for the evaluation and for a subclass to build on. It has no routers' loss.

        A classifier's logits come with their gradient.
        """
        state, batch = state_of(model), self._read(inputs)
        if batch.labels is not None:
            scores, labels = scoring.token_logprobs(state, batch), torch.from_numpy(batch.labels)
            problem = classifier.problem_of(state.spec.model.config, labels.ndim == 1)
            loss = classifier.losses(scores, labels.to(scores.device), problem).sum() / max(1, batch.labelled)
            return (loss, CausalLMOutput(loss=loss, logits=scores)) if return_outputs else loss
        if state.routers is not None and torch.is_grad_enabled():
            raise ShardwrightError(
                "compute_loss would leave out the routers' loss; do not override it, or turn off output_router_logits"
            )
        is_step = torch.is_grad_enabled() and num_items_in_batch is not None
        loss = -scoring.token_logprobs(state, batch).sum() / (num_items_in_batch if is_step else max(1, batch.labelled))
        if not return_outputs:
            return loss
        return loss, CausalLMOutput(loss=loss, logits=scoring.logits(state, batch) if self._wants_logits else None)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """Evaluates one batch, and makes whole logits only if they are wanted."""
        if state_of(model).head.pools and inputs.get("labels") is None:
            return None, scoring.logits(state_of(model), inputs), None
        self._wants_logits = not prediction_loss_only or type(self).compute_loss is not Trainer.compute_loss
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._wants_logits = True

    def _clip_grad_norm(self, model: Any) -> Tensor:
        return training.clip_grad_norm(state_of(model), self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Tensor | None = None) -> Tensor:
        return training.clip_grad_norm(state_of(model), math.inf) if grad_norm is None else grad_norm
