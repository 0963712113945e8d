"""These tests need servers that are installed elsewhere. `make test-servers` says where; else none is collected."""

import os
from pathlib import Path

import pytest

NEEDS = {"test_vllm.py": "SHARDWRIGHT_TEST_VLLM", "test_llama_cpp.py": "SHARDWRIGHT_TEST_LLAMA_CPP"}
collect_ignore = [file for file, variable in NEEDS.items() if not os.environ.get(variable)]
GAPS = []


def named(name):
    return os.environ.get(f"SHARDWRIGHT_TEST_{name}") or pytest.skip(f"run make test-servers {name}=...")


@pytest.fixture(scope="session")
def outputs(tmp_path_factory):
    from tests.servers.outputs import Outputs

    return Outputs(tmp_path_factory.mktemp("outputs"))


@pytest.fixture(scope="session")
def place():
    return named("VLLM")


@pytest.fixture(scope="session")
def llama():
    from tests.servers.llama_cpp import LlamaCpp

    names = ("LLAMA_CPP", "CONVERTER", "CONVERTER_PYTHON")
    return LlamaCpp(*(Path(named(name)) for name in names))


@pytest.fixture
def assert_served(request):
    """Takes a server's log-probabilities, and transformers' of our output and of the model that it came from."""

    def check(served, expected, original, tolerance):
        gap, control = (float((served - other).abs().mean()) for other in (expected, original))
        GAPS.append(f"{gap:9.1e} {tolerance:9.1e} {control:9.1e}  {request.node.nodeid.rpartition('/')[2]}")
        assert gap < tolerance, "the server's numbers are not transformers'"
        assert control > tolerance, "the original model would pass too, so this shows nothing"

    return check


def pytest_terminal_summary(terminalreporter):
    if GAPS:
        terminalreporter.section("mean gap in log-probability: from our output, its limit, and from the original")
        terminalreporter.line("\n".join(GAPS))
