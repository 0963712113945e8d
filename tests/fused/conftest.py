"""`make test-kernels` runs these, in Triton's interpreter. With `--device cuda` they run on a GPU. None downloads."""

import os

import pytest
import torch

from shardwright.runtime import accelerators
from tests import simulated
from tests.accelerator.conftest import _only_simulated, device, on_accelerator, variables  # noqa: F401
from tests.simulated import interpreter


def pytest_configure(config):
    if config.getoption("--device") == simulated.NAME:
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def here(device, monkeypatch):  # noqa: F811
    """A device on which this process runs Triton."""
    if device != simulated.NAME:
        return torch.device(device, 0)
    monkeypatch.setitem(accelerators.KNOWN, "cpu", accelerators.Accelerator(triton=interpreter.launch))
    return torch.device("cpu")
