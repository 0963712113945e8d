"""What a step does besides its products, beside transformers with `fully_shard`."""

import pytest

from tests.support import overhead

pytestmark = pytest.mark.simulated


def test_a_step_launches_fewer_kernels_and_moves_fewer_bytes_than_fully_shards(on_accelerator, folder_of):
    folder = folder_of(**overhead.SIZES, num_hidden_layers=2)
    ours, peer = (on_accelerator(2, overhead.of_step, folder, way, 256)[0] for way in ("ours", "fully_shard"))
    assert 0 < ours.kernels < peer.kernels
    assert 0 < ours.bytes < peer.bytes
