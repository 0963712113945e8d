import gc
import os
import subprocess
from collections import defaultdict
from contextlib import closing
from functools import cache

import pytest
import torch

from tests.support import tiny
from tests.support.equal import ORACLE_CACHE
from tests.support.pool import Pools, make_room
from tests.support.sampling import covering

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Tiny models gain nothing from threads, whose spinning would starve the ranks of other tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Ranks outnumber the cores. gloo's socket thread would preempt the thread that holds its lock, and then spin on it.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the thorough tests, and every case of the large matrices")
    parser.addoption("--seed", help="chooses the cases of the large matrices; by default git's hash of src")
    parser.addoption("--device", default="sim", help="the accelerator for tests/accelerator, such as cuda")


def pytest_configure(config):
    if not getattr(config.option, "numprocesses", None):  # the process that collects
        gc.disable()
    source = subprocess.getoutput("git rev-parse --short=7 HEAD:src 2>/dev/null") or "0"
    config.option.seed = config.option.seed or source  # xdist hands the options to its workers


def pytest_report_header(config):
    return "cases: all" if config.getoption("--all") else f"cases: a covering sample, by --seed {config.option.seed}"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    matrices, dropped = defaultdict(list), {item for item in items if item.get_closest_marker("thorough")}
    for item in items:
        if item.get_closest_marker("sample") and item not in dropped:
            matrices[item.function].append(item)
    for function, cases in matrices.items():
        most = next(iter(cases[0].get_closest_marker("sample").args), None)
        values = [case.callspec.params.values() for case in cases]
        kept = covering(values, config.option.seed + function.__name__, most=most)
        dropped |= {case for index, case in enumerate(cases) if index not in kept}
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported
    gc.enable()


@pytest.fixture(scope="session")
def on_ranks(pytestconfig):
    with closing(Pools(forks=not pytestconfig.getoption("--all"))) as pools:
        yield pools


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


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """seeing_folder(kind) is a tiny vision-language model, saved by plain transformers."""
    from tests.support import seeing

    @cache
    def make(kind):
        seeing.named(kind).model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return make


@pytest.fixture(scope="session")
def with_processor(tmp_path_factory):
    """with_processor(kind) is one that also has its processor and its chat template."""
    from tests.support import processors

    return cache(lambda kind="Qwen3VL": processors.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SHARDWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    shared = tmp_path_factory.getbasetemp()
    os.environ[ORACLE_CACHE] = str(shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared)
