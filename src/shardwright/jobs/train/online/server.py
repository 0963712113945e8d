"""Samples on the user's vLLM server. Weights reach it through a folder that both sides see, so no NCCL is shared."""

import http.client
import json
import shutil
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwright.errors import Interrupted, brief
from shardwright.families import peft
from shardwright.generate import sampler
from shardwright.generate.engine import Listener
from shardwright.generate.requests import Completion, Request
from shardwright.generate.sampler import Settings
from shardwright.models import saving
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control

CALL, FOLDER = "--sampler", ".sampler"
AT_ONCE = 256  # requests of one rank
NEEDS = {
    "/collective_rpc": "start it with VLLM_SERVER_DEV_MODE=1, on a host that sees {folder}",
    "/reset_prefix_cache": "start it with VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": (
        "start it with --enable-lora, a --max-lora-rank of at least --lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
        "on a host that sees {folder}"
    ),
}


class Server:
    """A source of samples. All ranks make one and call it together, and each asks for its own share."""

    def __init__(
        self, url: str, state: ParallelState, settings: Settings, out: Path, name: str, seconds: float
    ) -> None:
        """`name` tells this run's adapters from others'. `seconds` is the limit on each request."""
        self._url, self._state, self._settings = url.rstrip("/").removesuffix("/v1"), state, settings
        self._folder, self._name, self._seconds = out.absolute() / FOLDER, name, seconds
        self._pool, self._early = ThreadPoolExecutor(AT_ONCE, "shardwright-server"), dict[int, Future[Completion]]()
        self._is_adapter, self._version = bool(peft.configs(state.spec.model)), 0
        self._model = control.from_first(CALL, self._served)

    def _served(self) -> str:
        try:
            return str(next(one["id"] for one in self._ask("/v1/models")["data"] if not one.get("parent")))
        except (KeyError, TypeError, StopIteration, AttributeError):
            raise Interrupted(f"{self._url} lists no model; give --sampler the address of a vLLM server") from None

    def _ask(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        way_out = NEEDS.get(path, "see its log").format(folder=self._folder)
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as response:
                text = response.read()
        except urllib.error.HTTPError as error:
            said = error.read(300).decode(errors="replace")
            raise Interrupted(f"the server answered {path} with {error.code} ({said}); {way_out}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Interrupted(
                f"the server at {self._url} did not answer {path} ({brief(error)}); start it, or raise --call-timeout"
            ) from None
        with suppress(ValueError):
            return json.loads(text)
        return None

    def hand_over(self) -> None:
        """Gives the server the model's weights as they are now, or its adapter."""
        wait(self._early.values())
        self._version += 1
        saving.save(self._state.spec.model, folder := self._folder / str(self._version % 2), None)
        before, self._model = self._model, f"{self._name}-{self._version}" if self._is_adapter else self._model

        def load() -> None:
            if self._is_adapter:  # a new name has no prefix cache
                self._ask(
                    "/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": str(folder), "load_inplace": True}
                )
                if self._version > 1:
                    self._ask("/v1/unload_lora_adapter", {"lora_name": before})
            else:
                self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
                self._ask("/reset_prefix_cache", {})

        control.from_first(CALL, load)

    def begin(self, asked: Sequence[Request]) -> None:
        """Starts on requests that a later call will make."""
        self._early = {one.seed: self._pool.submit(self._sample, one) for one in sampler.heard_here(self._state, asked)}

    def __call__(self, asked: Sequence[Request], listener: Listener) -> None:
        def collect() -> None:
            mine = sampler.heard_here(self._state, asked)
            running = {self._early.get(x.seed) or self._pool.submit(self._sample, x): x for x in mine}
            self._early = {}
            for future in as_completed(running):
                listener(running[future], future.result())

        control.together(CALL, collect)

    def _sample(self, request: Request) -> Completion:
        stops = self._settings.stops
        body = {"model": self._model, "prompt": request.prompt.tolist(), "max_tokens": request.limit, "logprobs": 0}
        body |= {
            "seed": request.seed,
            "stop_token_ids": sorted(stops.tokens),
            "ignore_eos": True,
            "return_token_ids": True,
        }
        # The server's own defaults come from the model's generation config.
        body |= {"temperature": self._settings.distribution.temperature, "top_p": 1, "top_k": 0, "min_p": 0}
        found, made = self._ask("/v1/completions", body | {"repetition_penalty": 1}), Completion()
        with suppress(KeyError, TypeError, IndexError, ValueError):
            choice = found["choices"][0]
            for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                if 0 <= token < self._state.embedded and stops.add(made, int(token), float(logprob), request.limit):
                    return made
                if token not in made.token_ids[-1:]:
                    break
        raise Interrupted(
            f"the server's answer is not a whole sample of this model with its log-probabilities ({found!s:.200}); "
            "serve the same model, with a --max-model-len that holds a prompt and its answer"
        )

    def close(self) -> None:
        """Removes the folder, and the run's adapter from the server."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._state.mesh.world.index == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
            with suppress(Interrupted):
                if self._is_adapter and self._version:
                    self._seconds = min(self._seconds, 5)
                    self._ask("/v1/unload_lora_adapter", {"lora_name": self._model})
