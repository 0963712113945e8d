"""`--sampler`, against a stand-in for vLLM's server on loopback, which samples with plain transformers."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import peft
import pytest
import torch

import shardwright as sw
from shardwright.errors import JobError
from shardwright.jobs.train.online import tasks
from tests.support import oracle
from tests.support.online import lines, model_in, seen

pytestmark = pytest.mark.filterwarnings("ignore")


class Vllm:
    def __init__(self, folder, fault=None):
        self.folder, self.fault, self.models = folder, fault, {"base": oracle.load(folder)}
        self.lock, self.calls, self.is_stale = threading.Lock(), [], False

    def answer(self, path, body):
        self.calls.append(path)
        handed = self.calls.count("/collective_rpc")
        if self.fault == "no dev mode" and path == "/collective_rpc":
            return 404, {"detail": "Not Found"}
        if self.fault == "dies" and handed > 2:
            raise ConnectionResetError
        if path == "/collective_rpc":
            if self.fault != "other weights" and not (self.fault == "stops loading" and handed > 1):
                self.models["base"], self.is_stale = oracle.load(body["kwargs"]["weights_path"]), True
        elif path == "/reset_prefix_cache":
            self.is_stale = False
        elif path == "/v1/load_lora_adapter":
            self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(oracle.load(self.folder), body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        elif path == "/v1/completions":
            return 200, {"choices": [self.sample(**body)]}
        return 200, {"data": [{"id": "base"}]}

    @torch.no_grad()
    def sample(self, model, prompt, max_tokens, seed, temperature, stop_token_ids, **cuts):
        assert not self.is_stale and (cuts["top_k"], cuts["top_p"], cuts["repetition_penalty"]) == (0, 1, 1)
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed)
        while len(ids) < max_tokens and not set(ids) & set(stop_token_ids):
            logits = self.models[model](torch.tensor([prompt + ids])).logits[0, -1]
            ids.append(int((logits / temperature).softmax(0).multinomial(1, generator=generator)))
            logprobs.append(float((logits / (1 if self.fault == "raw" else temperature)).log_softmax(0)[ids[-1]]))
        return {"token_ids": None if self.fault == "no ids" else ids, "logprobs": {"token_logprobs": logprobs}}


@contextmanager
def serving(vllm):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            with vllm.lock:
                status, answer = vllm.answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    kind = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 99, "handle_error": lambda *_: None})
    with kind(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=str)
@pytest.mark.sample(1)
def test_the_server_samples_each_batch_with_the_weights_of_one_update_before(on_ranks, tmp_path, options):
    folder, out = model_in(tmp_path / "model"), tmp_path / "out"
    with serving(vllm := Vllm(folder)) as url:
        found = on_ranks(2, seen, folder, sampler=url, steps=4, temperature=0.7, out=out, **options)[0]
    gaps = [row["sampler_gap"] for row in lines(out / "metrics.jsonl")]
    assert gaps[0] < 1e-5 < 1e-3 < min(gaps[1:])
    model = (
        peft.PeftModel.from_pretrained(oracle.load(folder), out).base_model.model if options else oracle.load(folder)
    )
    for name, (weight, _) in found.updates[2][1].items():
        model.get_parameter(name).data.copy_(weight)
    document = found.episodes[3][0][0].documents[0]
    ids = torch.tensor(document.ids).long()
    logprobs = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0].detach()
    assert logprobs[-1] == pytest.approx(document.logprobs[-1], abs=1e-4)
    assert list(vllm.models) == ["base"] and not (out / ".sampler").exists()


def test_the_next_batch_is_asked_for_before_the_update(tmp_path):
    folder, real = model_in(tmp_path / "model"), tasks.Grpo.updates

    def updates(self, *args):
        for _ in range(2000):
            if vllm.calls.count("/v1/completions") == 3 * 2 + 2 * 12:
                return real(self, *args)
            threading.Event().wait(0.01)
        raise AssertionError(vllm.calls)

    with serving(vllm := Vllm(folder)) as url, patch.object(tasks.Grpo, "updates", updates):
        seen(folder, sampler=url, steps=2, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no dev mode", "answered /collective_rpc with 404 .*VLLM_SERVER_DEV_MODE=1"),
        ("other weights", "so it has other weights"),
        ("raw", "--logprobs-mode processed_logprobs"),
        ("no ids", "not a whole sample"),
        ("dies", "did not answer .*Step 2 is saved"),
        ("stops loading", r"so it has other weights.*Step \d+ is saved"),
    ],
)
@pytest.mark.sample(2)
def test_a_servers_fault_is_named_and_loses_no_step(tmp_path, fault, cause):
    folder = model_in(tmp_path / "model")
    vllm = Vllm(model_in(tmp_path / "other", seed=1) if fault == "other weights" else folder, fault)
    rate = {"stops loading": 0.01}.get(fault, 1e-4)
    with serving(vllm) as url, pytest.raises(JobError if "saved" in cause else sw.ShardwrightError, match=cause):
        seen(folder, sampler=url, steps=12, temperature=0.5, learning_rate=rate, out=tmp_path / "out")
    assert bool(list((tmp_path / "out").glob("checkpoint-*"))) == ("saved" in cause)
