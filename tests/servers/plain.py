"""Log-probabilities from plain transformers and peft, in float32."""

import peft
import torch

from tests.support import oracle


@torch.no_grad()
def distributions(folder, documents, adapter=None):
    """For each document, (tokens, vocabulary)."""
    model = oracle.load_decoded(folder)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return [model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1) for ids in documents]


def logprobs(folder, documents, adapter=None):
    """Of every token but each document's first, in one row."""
    pairs = zip(distributions(folder, documents, adapter), documents, strict=True)
    return torch.cat([found[range(len(ids) - 1), ids[1:]] for found, ids in pairs])
