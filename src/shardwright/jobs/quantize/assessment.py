"""What the quantization has cost on held-out samples: at the model's output, and in each layer."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from shardwright.families import classifier
from shardwright.families.hooks import swapped
from shardwright.jobs.quantize import CALL
from shardwright.jobs.quantize.original import WeightReader
from shardwright.jobs.quantize.passes import Flow
from shardwright.jobs.quantize.report import Closeness
from shardwright.jobs.quantize.stack import Stack
from shardwright.kernels import loss
from shardwright.runtime.comm import control
from shardwright.runtime.progress import announced

PROBE_TOKENS = 128  # of one sample of each kind, on which each layer is tried alone
MOST_PROBED_KINDS = 4


def probed(held_out: Sequence[tuple[str, np.ndarray]]) -> list[np.ndarray]:
    """Returns the few tokens on which each layer's own error is measured. They have no images."""
    cut = [(kind, ids[:PROBE_TOKENS]) for kind, ids in held_out if type(ids) is np.ndarray]
    length = max((len(ids) for _, ids in cut), default=0)
    firsts = {kind: ids for kind, ids in reversed(cut) if 2 * len(ids) > length}
    found = list(firsts.values())[:MOST_PROBED_KINDS]
    return [ids[: min(map(len, found))] for ids in found]


@announced("measuring the KL")
def closeness(
    stack: Stack, reader: WeightReader, flows: list[Flow], held_out: Sequence[tuple[str, np.ndarray]]
) -> dict[str, Closeness]:
    """Compares the models, by kind, at each token that predicts another, or at a classifier's documents."""
    weights, head, config = stack.slots(reader.read(sorted(stack.chain.after))), stack.head, stack.spec.model.config
    kinds, sums = {id(ids): kind for kind, ids in held_out}, defaultdict[str, np.ndarray](lambda: np.zeros(3))
    for flow in flows:
        assert flow.unquantized is not None
        documents = flow.samples.documents
        if head.pools:
            starts = np.cumsum([0, *map(len, documents[:-1])])
            predicts = torch.from_numpy(classifier.scored_tokens(np.concatenate(documents), starts, config))
        else:
            predicts = torch.from_numpy(np.concatenate([np.arange(len(ids))[::-1] > 0 for ids in documents]))
        sides = [stack.head_input(flow.samples, kept(), weights)[predicts] for kept in (flow.unquantized, flow.hidden)]
        with swapped(weights):
            parts = loss.chunks(len(sides[0]), 4 * head.outputs, sides[0].device)
            found = [torch.stack(head.compare(sides[0][part], sides[1][part]), 1).cpu() for part in parts]
        counts = [1 if head.pools else len(ids) - 1 for ids in documents]
        for ids, own in zip(documents, torch.cat([torch.zeros(0, 2, device="cpu"), *found]).split(counts), strict=True):
            sums[kinds[id(ids)]] += [*own.double().sum(0).tolist(), len(own)]
    every = control.gather(CALL, dict(sums), patient=True)
    totals = {kind: np.sum([one.get(kind, np.zeros(3)) for one in every], 0).tolist() for kind in kinds.values()}
    return {
        kind: Closeness(kl / count, same / count, int(count)) for kind, (kl, same, count) in totals.items() if count
    }
