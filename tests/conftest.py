import os
from collections import Counter
from contextlib import closing

import pytest
import torch

from tests.support import tiny
from tests.support.pool import Pools

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Tiny models gain nothing from threads, whose spinning would starve the ranks of other tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the thorough tests, and every case of the large matrices")
    parser.addoption("--device", default="sim", help="the accelerator for tests/accelerator, such as cuda")


def pytest_collection_modifyitems(config, items):
    seen = Counter()

    def is_kept(item):
        every = item.get_closest_marker("every")
        seen[item.function] += 1
        return not item.get_closest_marker("thorough") and not (every and (seen[item.function] - 1) % every.args[0])

    if not config.getoption("--all"):
        kept = set(filter(is_kept, items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session")
def on_ranks():
    with closing(Pools()) as pools:
        yield pools


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """folder_of(family, **config) is a tiny model, saved by plain transformers."""
    made = {}

    def make(family="llama", **overrides):
        key = repr((family, overrides))
        if key not in made:
            folder = tmp_path_factory.mktemp(family)
            tiny.model(family, **overrides).save_pretrained(folder)
            made[key] = folder
        return str(made[key])

    return make


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SHARDWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
