"""Divides attention heads among ranks, when neither query nor KV heads need divide evenly."""

from dataclasses import dataclass

from torch import Tensor, cat

from shardwright.runtime.partition import share


@dataclass(frozen=True)
class Heads:
    """Some query heads, and the KV heads that they read. Two ranks may both need one KV head."""

    queries: range
    group: int  # query heads that read one KV head

    @classmethod
    def of_rank(cls, heads: int, kv_heads: int, ranks: int, index: int) -> "Heads":
        """Returns the heads of rank `index`, when the query heads are divided as evenly as they can be."""
        return cls(share(heads, ranks, index), heads // kv_heads)

    @property
    def kv(self) -> range:
        """The KV heads that these queries read."""
        first = self.queries.start // self.group
        return range(first, -(-self.queries.stop // self.group) if self.queries else first)

    @property
    def is_even(self) -> bool:
        """Whether each KV head has equally many of these queries, which is what kernels assume."""
        readers = [sum(q // self.group == kv for q in self.queries) for kv in self.kv]
        return len(set(readers)) <= 1

    @property
    def kv_after_repeat(self) -> list[int]:
        """The KV heads that `even_out` gives."""
        return list(self.kv) if self.is_even else [q // self.group for q in self.queries]

    def even_out(self, x: Tensor) -> Tensor:
        """Repeats the KV heads of x (T, G', D) so that each query head has its own, if the groups are uneven."""
        if self.is_even:
            return x
        return cat([x.narrow(1, kv - self.kv.start, 1) for kv in self.kv_after_repeat], 1)
