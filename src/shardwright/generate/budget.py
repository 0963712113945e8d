"""How large a call's cache is: as large as its samples can use, within the budget."""

from collections.abc import Sequence

import torch

from shardwright.errors import ShardwrightError
from shardwright.generate.cache import Footprint
from shardwright.generate.scheduler import FIRST_PAGE, FIRST_SLOT, Capacity, pages_for
from shardwright.generate.tree import Sample
from shardwright.runtime import devices
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import size_text

PAGE = 64  # tokens
# By default: sequences that run at once, and tokens of prompts in a forward.
LIMITS = {"cpu": (128, 1024)}
ACCELERATOR_LIMITS = (256, 4096)
SLACK = 8  # pages and slots
WEIGHTS_SHARE = 0.6  # of the free memory, that gathered weights may take
CACHE_SHARE = 0.7  # of what is left. The rest is for a forward's activations and logits


def free_bytes(device: torch.device, call: str) -> int:
    """Returns the memory that this rank may still allocate. All ranks call it."""
    if not devices.is_accelerator(device):
        return usage.free_bytes(device) // len(control.host_ranks(call))
    unused = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return (usage.free_bytes(device) + unused) // control.gather(call, name := devices.identity(device)).count(name)


def outgrows(tokens: int, footprint: Footprint, budget: int) -> bool:
    """Returns whether one sequence may need more than the budget, with room for a few shared prefixes."""
    return (tokens + SLACK * PAGE) * footprint.token_bytes + SLACK * footprint.slot_bytes > budget


def capacity(samples: Sequence[Sample], footprint: Footprint, budget: int, sequences: int, chunk: int) -> Capacity:
    """Returns the cache for these samples. It refuses a budget that does not hold each of them alone."""
    paths = [sample.path() for sample in samples]
    pages = {node: pages_for(node.most, PAGE) for path in paths for node in path}
    alone, depths = (
        sorted(sizes, reverse=True) for sizes in ([sum(map(pages.__getitem__, x)) for x in paths], map(len, paths))
    )
    least = max(alone, default=0), max(depths, default=0)
    # The scheduler keeps some pages spare as it admits.
    wanted = (
        min(sum(pages.values()), sum(alone[:sequences])) + min(sequences, len(samples)) // 4,
        min(len(pages), 2 * sequences + least[1]),
    )

    def size(pages: int, slots: int) -> int:
        return (FIRST_PAGE + pages) * PAGE * footprint.token_bytes + (FIRST_SLOT + slots) * footprint.slot_bytes

    if size(*least) > budget:
        raise ShardwrightError(
            f"the longest prompt and its answer need a cache of {size_text(size(*least))}, and it may have "
            f"{size_text(budget)}; lower max_new_tokens, raise cache_memory, or use more tp or pp"
        )
    share = min(1.0, (budget - size(*least)) / max(1, size(*wanted) - size(*least)))
    shares = share if footprint.token_bytes else 1, share if footprint.slot_bytes else 1
    found = [low + int((high - low) * part) for low, high, part in zip(least, wanted, shares, strict=True)]
    return Capacity(found[0], found[1], PAGE, sequences, chunk)
