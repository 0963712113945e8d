"""Ranks layouts by the cost model, and confirms the best by a dry run of the real step on meta tensors."""

import shlex
import time
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from shardwright.config import declaration
from shardwright.config import layout as layouts
from shardwright.config.layout import Layout
from shardwright.config.shared import LENGTH, RANKS
from shardwright.errors import ShardwrightError, brief
from shardwright.families import towers
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.parallel.parallelize import verify_layout
from shardwright.plan import dry_run
from shardwright.plan.choices import CHOSEN, Candidate, Choice, Job, Report
from shardwright.plan.cost import DRY_RUN_MARGIN, HEADROOM, MODEL_MARGIN, Costs
from shardwright.plan.model import PlannedModel
from shardwright.plan.ranking import At, Ranking
from shardwright.plan.shape import Shape
from shardwright.runtime.hardware import Hardware
from shardwright.runtime.logs import log

CONFIRMED = 3
QUIET_SECONDS = 2.0  # after which each dry run is logged
MOST_DRY_RUNS = 6
MOST_RANKS, LONGEST = int(RANKS.most), int(LENGTH.most)


class Planner:
    """Finds the best layouts and memory options for training one model on given hardware."""

    def __init__(self, subject: PlannedModel, hardware: Hardware, only: str | None = None) -> None:
        """If `only` names a layout, just the memory options are searched."""
        self.subject, self.hardware, self._only = subject, hardware, only
        whole = ModelSpec.of(subject.blueprint.build(torch.float32, whole=True))
        self.parameters = sum(p.numel() for p in whole.model.parameters())
        depth = dry_run.Depths.of(whole, range(len(whole.blocks)), 0).runs[0]  # with each kind of layer
        self._shallow = subject.cut(depth).build(torch.float32)[0]  # towers are found at this depth
        seeing = sum(p.numel() for name, p in towers.parameters(whole.model).items() if "audio" not in name)
        self.spec = ModelSpec.of(towers.set_aside(whole.model))
        tuned, byte_layouts = subject.build(torch.float32) if subject.is_adapted or subject.packed else (self.spec, {})
        self.trained_parameters = sum(p.numel() for p in tuned.model.parameters() if p.requires_grad)
        self.shape = Shape.of(self.spec, self.trained_parameters if subject.is_adapted else 0, byte_layouts)
        self.notes: list[str] = []
        if (held := subject.blueprint.holds_towers) or subject.sees:
            vision = vars(getattr(whole.model.config, "vision_config", None) or whole.model.config)
            streams = 1 + sum(len(x or ()) for name, x in vision.items() if name.endswith("deepstack_visual_indexes"))
            self.shape = replace(self.shape, towers=seeing, towers_held=held, streams=streams)
            self.trained_parameters += seeing * (held and not subject.is_adapted)
            self.notes.append(
                "The weights include the towers, and a step's features as if every token were of an image. The towers' "
                "own time and activations depend on the images, and are not counted."
            )
        self._began = time.monotonic()
        self._allows, self._every = (
            cache(self._is_allowed),
            cache(partial(layouts.every, experts=self.shape.expert_count)),
        )
        self._dry_runs: dict[object, Candidate] = {}
        probe_packing(self._shallow)

    def _is_allowed(self, axis: str, degree: int) -> bool:
        try:
            # The shallow model may have too few layers for this many stages, but whether they separate is the same.
            verify_layout(self._shallow, Layout(**{axis: min(degree, 2) if axis == "pp" else degree}))
        except ShardwrightError as error:
            if degree == 2:
                self.notes.append(f"Left out: {error}.")
            return False
        return axis != "pp" or degree <= self.shape.layers

    def _layouts(self, job: Job) -> list[Layout]:
        """Lists the layouts that the model supports. Those with idle ranks are left out, unless all have some."""
        if self._only is not None:
            verify_layout(self.spec, only := layouts.parse(self._only, job.ranks))
            return [only]
        allowed = [
            one
            for one in self._every(job.ranks)
            if all(self._allows(axis, degree) for axis, degree in vars(one).items() if degree > 1 and axis != "ep")
        ]
        busy = [
            one
            for one in allowed
            if one.data <= job.batch_size and one.ulysses * one.tensor <= max(1, self.shape.heads)
        ]
        return busy or allowed

    def _choices(self, job: Job, smallest_only: bool) -> list[Choice]:
        """Lists the combinations of ZeRO stage, checkpointing, offload and micro-batch size.

        `smallest_only` keeps just the micro-batch size 1, which is enough to tell whether anything fits.
        """
        on_cpu, fixed = self.hardware.device == "cpu", job.fixed
        store = fixed.get("activation_offload") or ("disk" if on_cpu else "cpu")
        modes: list[dict[str, Any]] = [{}]
        for place, keeps in product((None, store), (True, False)):
            modes.append({"grad_checkpoint": True, "keep_attention": keeps, "activation_offload": place})
        sizes = [1] if smallest_only else [1 << power for power in range((job.batch_size - 1).bit_length() + 1)]
        every = product((3, 2, 0), modes, [False] if on_cpu else [False, True], sizes)
        made = (
            Choice(zero=zero, cpu_offload=on_host, micro_batch_size=size, **mode) for zero, mode, on_host, size in every
        )
        found = (replace(choice, **fixed) for choice in made)
        return [c for c in dict.fromkeys(found) if c.grad_checkpoint or not (c.keep_attention or c.activation_offload)]

    def _fits(self, job: Job) -> bool:
        return bool(Costs(self.shape, job, self.hardware, self._layouts(job), self._choices(job, True)).fits.any())

    def fitting(self, job: Job) -> Candidate | None:
        """Returns a candidate that a dry run shows to fit, or None.

        Those with the least memory are tried first, because dry runs of long sequences are slow.
        """
        ranking = self._ranking(job)
        for _ in range(CONFIRMED):
            if (at := ranking.smallest()) is None:
                break
            if (found := self._dry_run(job, ranking, at)).fits:
                return found
        return None

    def _ranking(self, job: Job) -> Ranking:
        choices = self._choices(job, False)
        return Ranking(self.shape, job, self.hardware, self._layouts(job), choices, partial(self._command, job))

    def _dry_run(self, job: Job, ranking: Ranking, at: At) -> Candidate:
        """Dry-runs a candidate, unless that has been done, and records the result in the ranking."""
        guess = ranking.candidate(at)
        if guess.command not in self._dry_runs:
            self._dry_runs[guess.command] = guess if job.frozen else self._confirm(job, ranking.layouts[at[0]], guess)
        ranking.record_dry_run(at, self._dry_runs[guess.command])
        return self._dry_runs[guess.command]

    def at_longest(self, job: Job, top: int) -> list[Candidate]:
        """Returns the `top` candidates at the longest length, with fewer dry runs than `candidates` makes.

        The fastest is put first if its dry run fits. Otherwise the one from `fitting` is.
        """
        if (known := self.fitting(job)) is None:
            return self.candidates(job, top, 1)
        ranking = self._ranking(job)
        first = leader if (leader := self._dry_run(job, ranking, ranking.best(1)[0])).fits else known
        ranking.add_safety_margin()
        others = (ranking.candidate(at) for at in ranking.best(top + 1))
        return [first, *(one for one in others if one.layout != first.layout)][:top]

    def longest(self, job: Job) -> int | None:
        """Returns the longest sequence length that fits, or None.

        It bisects on the cost model, and then shortens the result until a dry run agrees.
        """
        low, high = 1, (self.spec.position_limit or LONGEST) + 1
        while high - low > max(1, low // 100):
            middle = max(low + 1, int((low * high) ** 0.5))
            low, high = (middle, high) if self._fits(replace(job, length=middle)) else (low, middle)
        low = high - 1 if high - 1 == self.spec.position_limit else low
        lengths = (_round(int(low * share)) for share in (1, 0.9, 0.8, 0.65, 0.5, 0.25))
        return next((n for n in lengths if n > 1 and self.fitting(replace(job, length=n))), None)

    def fewest_ranks(self, job: Job) -> int | None:
        """Returns the fewest ranks on which the job fits, among 2, 4, 8, ... times its own count, or None."""
        jobs = (replace(job, ranks=job.ranks << power) for power in range(1, 15) if not self._only)
        return next(
            (one.ranks for one in jobs if one.ranks <= MOST_RANKS and self._fits(one) and self.fitting(one)), None
        )

    def candidates(self, job: Job, top: int, confirmed: int = CONFIRMED) -> list[Candidate]:
        """Returns the `top` layouts, each with its best memory options. The first `confirmed` get a dry run.

        Those that fit come first, by speed. The others follow, by memory.
        """
        ranking = self._ranking(job)
        if job.frozen:  # a dry run is of a training step, which has far more activations
            return [ranking.candidate(at) for at in ranking.best(top)]
        for turn in range(MOST_DRY_RUNS):
            # The best few get a dry run. After that, it continues only while the leader has had none.
            leaders = ranking.best(min(top, confirmed) if ranking.fits.any() and turn < confirmed else 1)
            if (at := next((at for at in leaders if at not in ranking.dry_runs), None)) is None:
                break
            self._dry_run(job, ranking, at)
        ranking.add_safety_margin()
        found = [ranking.candidate(at) for at in ranking.best(top)]
        if found[0].fits or (known := self.fitting(job)) is None:
            return found
        # That is how `longest` searches, so the length that it names must fit here too.
        return [known, *(one for one in found if one.layout != known.layout)][:top]

    def _with_safety_margin(self, guess: Candidate) -> Candidate:
        """Decides whether a candidate fits when it cannot have a dry run."""
        peak = guess.peak_memory_bytes + (MODEL_MARGIN - 1) * guess.memory["activations"]
        return replace(guess, fits=guess.fits and DRY_RUN_MARGIN * peak <= HEADROOM * self.hardware.memory)

    def _confirm(self, job: Job, layout: Layout, guess: Candidate) -> Candidate:
        """Replaces the cost model's memory and traffic with those of a dry run."""
        if time.monotonic() - self._began > QUIET_SECONDS:
            log.info(f"dry run of {layout} at {job.length:,} tokens")
        choice = Choice(**{key: getattr(guess, key) for key in CHOSEN})
        try:
            figures = dry_run.run(self.subject, self.spec, job, layout, choice, self.hardware.device)
        except (
            RuntimeError,
            NotImplementedError,
            ShardwrightError,
        ) as error:  # the model's code needs its tensors' values
            self.notes.append(
                f"The step needs real data ({brief(error)}), so the figures are the cost model's, with no dry run."
            )
            return self._with_safety_margin(guess)
        one = Costs(self.shape, job, self.hardware, [layout], [choice])
        memory = figures.memory | {"weights": figures.memory["weights"] + int(one.for_images.item())}
        peak = sum(memory.values())
        fits = (
            DRY_RUN_MARGIN * peak <= HEADROOM * self.hardware.memory
            and guess.host_memory_bytes <= self.hardware.host_memory
        )
        return replace(
            guess,
            fits=fits,
            peak_memory_bytes=peak,
            memory=memory,
            bytes_sent=figures.bytes_sent,
            confirmed=True,
        )

    def _command(self, job: Job, layout: Layout, choice: Choice) -> str:
        """Returns the command line that trains with this layout and choice."""
        words = [
            "shardwright",
            "train",
            self.subject.blueprint.name,
            "--data",
            "DATA",
            *self.subject.words,
            "--layout",
            str(layout),
        ]
        words += ["--length", str(job.length), "--batch-size", str(job.batch_size), "--dtype", job.dtype]
        words += declaration.words(vars(choice))
        per_host = self.hardware.ranks_per_host
        if job.ranks > per_host:
            words = ["srun", f"--ntasks={job.ranks}", f"--ntasks-per-node={per_host}", *words]
        return shlex.join(words)


def _round(length: int) -> int:
    """Rounds a length down to five significant binary digits."""
    return length >> (shift := max(0, length.bit_length() - 5)) << shift


def plan(subject: PlannedModel, hardware: Hardware, job: Job, longest: bool, only: str | None, top: int) -> Report:
    """Ranks the layouts for a job, and returns the report of `shardwright plan`.

    With `longest`, the job's length is replaced by the longest that fits. `only` restricts the plan to one layout.
    """
    planner = Planner(subject, hardware, only)
    job = replace(job, length=planner.longest(job) or 2) if longest else job
    found = planner.at_longest(job, top) if longest else planner.candidates(job, top)
    length, ranks = (None, None) if found[0].fits else (planner.longest(job), planner.fewest_ranks(job))
    dry_run.forget()
    sizes = job.ranks, int(hardware.memory), job.length, job.batch_size
    return Report(
        found,
        subject.blueprint.name,
        hardware.name,
        *sizes,
        job.dtype,
        length,
        ranks,
        list(dict.fromkeys(planner.notes)),
        parameters=planner.parameters,
        trained_parameters=planner.trained_parameters,
    )
