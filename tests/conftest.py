import gc
import os
from collections import defaultdict
from contextlib import closing

import pytest
import torch

from tests.support import tiny
from tests.support.pool import Pools, make_room
from tests.support.sampling import covering

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Tiny models gain nothing from threads, whose spinning would starve the ranks of other tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the thorough tests, and every case of the large matrices")
    parser.addoption("--device", default="sim", help="the accelerator for tests/accelerator, such as cuda")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    matrices, dropped = defaultdict(list), {item for item in items if item.get_closest_marker("thorough")}
    for item in items:
        if item.get_closest_marker("sample") and item not in dropped:
            matrices[item.function].append(item)
    for cases in matrices.values():
        marker = cases[0].get_closest_marker("sample")
        values = [[case.callspec.params[name] for name in marker.args or case.callspec.params] for case in cases]
        kept = covering(values, **marker.kwargs)
        dropped |= {case for index, case in enumerate(cases) if index not in kept}
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported


@pytest.fixture(scope="session")
def on_ranks(pytestconfig):
    def run(ranks, *args, **kwargs):
        if ranks == 3 and not pytestconfig.getoption("--all"):  # the tiny models divide unevenly over two as well
            pytest.skip("three ranks are started only with --all")
        return pools(ranks, *args, **kwargs)

    with closing(Pools()) as pools:
        yield run


@pytest.fixture(scope="module", autouse=True)
def _room():
    make_room()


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
