"""Speed and memory of a run."""

from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.progress import size_text
from shardwright.step.batch import Batch

WARM_UP_STEPS = 2


class Meter:
    """Measures a run's tokens a second, model FLOPs utilization and peak memory, leaving out its warm-up."""

    def __init__(self, state: ParallelState, counts_flops: bool = True) -> None:
        self._state, self._counts_flops = state, counts_flops
        self._attention_width = sum(a.heads * a.head_dim for a in state.spec.attentions)
        self._count = 0
        self._seconds = self._tokens = self._flops = 0.0
        self.peak_memory = 0

    def add(self, batch: Batch, seconds: float, peak_memory: int) -> None:
        """Counts one step."""
        tokens = len(batch.ids)
        pairs = int(batch.positions.sum()) + tokens  # of a query and a key that it sees
        flops = 6 * tokens * self._state.active_parameters + 12 * pairs * self._attention_width
        self._count += 1
        if self._count <= WARM_UP_STEPS + 1:  # until a step follows the warm-up, the latest stands for all
            self._seconds = self._tokens = self._flops = 0.0
        self._seconds, self._tokens, self._flops = self._seconds + seconds, self._tokens + tokens, self._flops + flops
        self.peak_memory = peak_memory

    @property
    def tokens_per_second(self) -> float:
        """Over all ranks, without padding."""
        return self._tokens / self._seconds if self._seconds else 0.0

    @property
    def share_of_peak(self) -> float | None:
        """The model FLOPs utilization: useful FLOPs over the devices' published rate. Recomputation is not counted."""
        peak = self._counts_flops and devices.peak_flops(self._state.mesh.device, self._state.options.dtype)
        return self._flops / self._seconds / peak / self._state.mesh.world.size if peak and self._seconds else None

    def __str__(self) -> str:
        share = "" if self.share_of_peak is None else f" ({self.share_of_peak:.0%} of peak)"
        return f"{self.tokens_per_second:,.0f} tokens/s{share}  {size_text(self.peak_memory)}"
