import os

import pytest

from tests.support import tiny
from tests.support.pool import Pool

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(scope="session")
def on_ranks():
    """on_ranks(n, fn, *args) runs fn on n ranks, and returns each one's result."""
    pools = {}

    def run(ranks, fn, *args, **kwargs):
        if ranks not in pools or not pools[ranks].alive:
            pools[ranks] = Pool(ranks)
        return pools[ranks].run(fn, *args, **kwargs)

    yield run
    for pool in pools.values():
        pool.close()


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
