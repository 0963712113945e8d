"""These tests run on the simulated accelerator, or with `--device cuda` on GPUs. None needs a download."""

import os
import sys
from contextlib import closing

import pytest

from shardwright.runtime.environment import SHARE_DEVICES
from tests import simulated
from tests.simulated import build
from tests.support.pool import Pools


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("--device")


@pytest.fixture(scope="session")
def variables(device):
    """Under which a process has the accelerator."""
    if device != simulated.NAME:
        return {SHARE_DEVICES: "1"}
    sys.path.append(str(build.folder()))  # ranks are given their launcher's path
    return build.environment()


@pytest.fixture
def environment(variables):
    return os.environ | variables


@pytest.fixture(scope="session")
def on_accelerator(device, variables):
    with closing(Pools(device, variables)) as pools:
        yield pools


@pytest.fixture(autouse=True)
def _only_simulated(request, device):
    if request.node.get_closest_marker("simulated") and device != simulated.NAME:
        pytest.skip("it needs what only the simulated accelerator can tell")
