"""Opens a folder in a vLLM that is installed elsewhere. `place` is its virtual environment, or its Python."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
from safetensors.torch import load

# vLLM would otherwise report its usage, and find this host's address by way of an outside one.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
QUICK = {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ENGINE = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 1,  # with more, the CPU build cannot score prompts under an adapter
    "kv_cache_memory_bytes": 1 << 30,
}


class Refused(Exception):
    """vLLM failed. The text is the end of its log."""


def interpreter(place):
    return (Path(place, "bin", "python") if Path(place).is_dir() else Path(place)).absolute()


def foreign_environment():
    """For a program that has its own packages and threads."""
    return {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "OMP_NUM_THREADS")}


def _run(place, task, **request):
    with tempfile.TemporaryDirectory() as scratch:
        asked, answer = Path(scratch, "request.json"), Path(scratch, "answer")
        asked.write_text(json.dumps(request))
        done = subprocess.run(
            # -P, or the script would import this file as vllm.
            [interpreter(place), "-P", Path(__file__).with_name("in_vllm.py"), task, asked, answer],
            env=foreign_environment() | QUICK | LOCAL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if not answer.exists():
            raise Refused(done.stdout[-12000:])
        return answer.read_bytes()


@contextmanager
def serving(place, folder, *flags):
    """Starts the server on loopback, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [interpreter(place), "-m", "vllm.entrypoints.openai.api_server", "--model", folder, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--kv-cache-memory-bytes", str(1 << 29)]
    open_to_us = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "TORCHDYNAMO_DISABLE": "1"}
    with tempfile.TemporaryFile("w+") as said:
        process = psutil.Popen(command, env=foreign_environment() | LOCAL | open_to_us, stdout=said, stderr=said)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(psutil.Error):
                for one in (*process.children(recursive=True), process):
                    one.kill()
            said.seek(0)
            print(said.read()[-6000:])


def logprobs(place, folder, documents, adapter=None, is_3d_lora_weight=False, **engine):
    """For each list of token ids, log p(token | those before it) of every token but the first.

    `adapter` is the folder of a LoRA on `folder`. The other keywords are those of `vllm.LLM`. With no
    documents, the model and the adapter are only loaded.
    """
    longest = max(map(len, documents), default=63)
    own = {"model": str(folder), "enable_lora": adapter is not None, "max_model_len": longest + 1}
    lora = adapter and {"lora_path": str(adapter), "is_3d_lora_weight": is_3d_lora_weight}
    return json.loads(_run(place, "logprobs", engine=ENGINE | own | engine, documents=documents, adapter=lora))


def parameters(place, folder):
    """What vLLM's loader makes of the checkpoint, by vLLM's names. No kernel is chosen or run."""
    return load(_run(place, "parameters", engine=ENGINE | {"model": str(folder), "max_model_len": 64}))


@cache
def multiplies_int8_exactly(place):
    return json.loads(_run(place, "int8_product"))
