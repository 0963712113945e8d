"""Converts a folder to GGUF and opens it in llama-server, both installed elsewhere."""

import json
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from tests.servers.vllm import foreign_environment, interpreter


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path  # the folder with llama-server
    converter: Path  # convert_hf_to_gguf.py
    python: Path  # which has the converter's requirements

    def run_python(self, *args):
        done = subprocess.run(
            [interpreter(self.python), *args], env=foreign_environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    def convert(self, folder, file, *options):
        self.run_python(self.converter, folder, "--outtype", "f32", "--outfile", file, *options)
        return file

    def convert_adapter(self, folder, base, file):
        script = self.converter.with_name("convert_lora_to_gguf.py")
        self.run_python(script, folder, "--base", base, "--outtype", "f32", "--outfile", file)
        return file

    @contextmanager
    def serving(self, file, *options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = Server(free.getsockname()[1])
        command = [self.programs / "llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(server.port)]
        command += ["--ctx-size", "512", "--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32"]
        with (
            tempfile.NamedTemporaryFile() as log,
            subprocess.Popen(
                [*command, "--flash-attn", "off", *options], env=foreign_environment(), stdout=log, stderr=log
            ) as process,
        ):
            try:
                while not server.is_ready():
                    assert process.poll() is None, Path(log.name).read_text(errors="replace")[-4000:]
                    time.sleep(0.2)
                yield server
            finally:
                process.kill()


@dataclass(frozen=True)
class Server:
    port: int

    def _ask(self, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
            return json.loads(connection.getresponse().read())
        finally:
            connection.close()

    def is_ready(self):
        with suppress(OSError):
            return self._ask("/health").get("status") == "ok"
        return False

    def tokenize(self, text):
        return self._ask("/tokenize", {"content": text, "parse_special": True})["tokens"]

    def likeliest(self, ids, count=8):
        """After each prefix of `ids`, {token: log-probability} of the likeliest. It cannot score a prompt's own."""
        # It reports nothing for a token that ends inside a character, so the one that it samples is made a plain one.
        plain = self.tokenize("a")[-1]
        asked = {"n_predict": 1, "n_probs": count, "temperature": 0, "logit_bias": [[plain, 1000]]}
        answers = (self._ask("/completion", asked | {"prompt": ids[:end]}) for end in range(1, len(ids) + 1))
        tops = (answer["completion_probabilities"][0]["top_logprobs"] for answer in answers)
        return [{entry["id"]: entry["logprob"] for entry in top} for top in tops]
