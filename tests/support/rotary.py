"""Rotary schemes that depend on the length, on documents below and above the length at which they change."""

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_step

SCHEMES = {
    "dynamic": {"factor": 4.0},
    "longrope": {"original_max_position_embeddings": 12, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}


def folder(folder_of, kind):
    scheme = {"rope_type": kind, "rope_theta": 100.0} | SCHEMES[kind]
    return folder_of(rope_parameters=scheme, max_position_embeddings=12 if kind == "dynamic" else 48)


def assert_each_alone(folder, layout):
    reference, batch = oracle.load(folder), tiny.packed(((30, 10, 12), (20, 13, 19)))
    batch["input_ids"][1, :9] = batch["input_ids"][0, 30:39] = batch["input_ids"][0, :9]  # a prefix to share
    rotary = reference.model.rotary_emb

    def forget(module, args, kwargs):
        """transformers keeps the frequencies of its longest call until a short one comes."""
        module.forward(args[0], batch["position_ids"][:1, :1])

    rotary.register_forward_pre_hook(forget, with_kwargs=True)
    assert_step(sw.load(folder, layout, "float32"), reference, batch)
