"""Streamed data: every row once an epoch, the same under any layout and across a resume, from a file or a URL."""

import gzip
import json
import re
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest

import shardwright as sw
from shardwright.config.data import Selection
from shardwright.data import corpus, encoding, pieces, source, stream
from shardwright.data.rows import Reading
from shardwright.errors import JobError
from shardwright.models.blueprint import Blueprint
from tests.support import online, templates
from tests.support.options import evaluate
from tests.support.preferences import assistant, user, written

ROWS = [{"text": f"<{n}> " + "whale " * (n % 7)} for n in range(400)]
LINES = [json.dumps(row) + "\n" for row in ROWS]
TOKENIZER = templates.tokenizer_for(online.TEMPLATE, online.MARKERS)


@contextmanager
def small_blocks():
    with ExitStack() as stack:
        for module, name, value in (
            (pieces, "BLOCK_BYTES", 2048),
            (pieces, "LANES", 4),
            (stream, "SEQUENCE_BYTES", 1),
            (source, "LARGE", 4096),
        ):
            stack.enter_context(patch.object(module, name, value))
        yield


def saved(folder, kind):
    folder.mkdir(exist_ok=True)
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "rows.parquet", row_group_size=37)
    elif kind == "gz":
        for part in range(5):
            (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress("".join(LINES[part::5]).encode()))
    else:
        texts = {
            "jsonl": "\ufeff" + "\r\n".join(LINES).rstrip(),
            "json": json.dumps(ROWS, indent=1),
            "csv": "text\n" + "".join(f"{row['text']}\n" for row in ROWS),
            "txt": "".join(f"{row['text']}é\n" for row in ROWS),
        }
        (folder / f"rows.{kind}").write_text(texts[kind])
    return str(folder)


@contextmanager
def streamed(name, record=None):
    with small_blocks(), ExitStack() as owner:
        streaming = corpus.Streaming([True], {0: record} if record else {}, owner, None)
        yield corpus.read(
            Selection([name]), lambda: TOKENIZER, Reading(300), 4096 if "txt" in name else 64, 0, streaming=streaming
        )


def numbers(data, positions):
    data.reach(positions.stop)
    return [int(n) for at in positions for x in data.documents(at) for n in re.findall(r"<(\d+)>", TOKENIZER.decode(x))]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "gz", "json", "csv", "txt"])
@pytest.mark.sample(2)
def test_each_epoch_has_every_row_once_in_a_new_order_and_any_place_resumes(tmp_path, kind):
    with streamed(name := saved(tmp_path / kind, kind)) as data:
        first, second = data.end(1, 3 * len(data) + 400), data.end(2, 3 * len(data) + 400)
        epochs = numbers(data, range(first)), numbers(data, range(first, second))
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(400)) and epochs[0] != epochs[1]
        if kind in ("jsonl", "parquet"):
            assert max(epochs[0][:60]) - min(epochs[0][:60]) > 150 and len(data) == pytest.approx(first, rel=0.35)
        places = [(at, numbers(data, range(at, second)), data.release(at)) for at in (0, first // 2, first, first + 1)]
    for at, rest, record in places:
        with streamed(name, json.loads(json.dumps(record))) as data:
            assert numbers(data, range(at, second)) == rest


def train(folder, data, **options):
    with small_blocks():
        return sw.train(
            folder, data, **{"length": 64, "batch_size": 24, "dtype": "float32", "learning_rate": 0.01} | options
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return online.model_in(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.sample(1)
def test_a_large_file_is_streamed_to_its_end_and_resumes_under_another_layout(on_ranks, folder, tmp_path, mixed):
    (few := tmp_path / "few.jsonl").write_text("".join(LINES[:30]))
    data = [saved(tmp_path / "data", "jsonl"), *[str(few)] * mixed]
    whole = on_ranks(
        2, train, folder, data, out=tmp_path / "a", save_every=3, keep=0, packing=False, eval_fraction=0.02
    )[0]
    assert "is streamed" in (tmp_path / "a" / "report.html").read_text()
    if not mixed:
        assert whole.step == -(-392 // 24)
    assert 0 < online.lines(tmp_path / "a" / "metrics.jsonl")[-1]["learning_rate"] < 2e-4
    resumed = train(folder, data, resume_from=tmp_path / "a" / "checkpoint-9", layout="fsdp", out=tmp_path / "b")
    assert resumed.losses == pytest.approx(whole.losses[9:], rel=1e-4)
    assert resumed.eval_figures[whole.step] == pytest.approx(whole.eval_figures[whole.step], rel=1e-3)


def test_training_starts_with_two_blocks_read_and_changed_data_is_refused(folder, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("".join(LINES * 50))
    counts, write = Counter(), encoding.write
    with patch.object(encoding, "write", lambda *args: counts.update(["blocks"]) or write(*args)):
        train(folder, str(file), steps=2, batch_size=2, out=tmp_path / "out", save_every=2)
    assert counts["blocks"] <= 2
    file.write_text("".join(LINES * 50).replace("whale", "shark"))
    with pytest.raises(sw.ShardwrightError, match="is not the data of the checkpoint's run"):
        train(folder, str(file), steps=4, out=tmp_path / "out", resume=True)


def test_a_late_bad_row_is_named_and_left_out_and_many_stop_the_run_with_a_checkpoint(folder, tmp_path, caplog):
    with streamed(name := saved(tmp_path / "data", "jsonl")) as data:
        late = numbers(data, range(data.end(1, 2 * len(data))))[-100:]
    text = (file := Path(name, "rows.jsonl")).read_bytes()
    file.write_bytes(text.replace(f'"<{late[0]}>'.encode(), f"'<{late[0]}>".encode()))
    assert train(folder, name).finished and re.search(
        r"a row is left out, since this is not .*line at byte \d", caplog.text
    )
    for number in late:
        text = text.replace(f'"text": "<{number}>'.encode(), f'"txet": "<{number}>'.encode())
    file.write_bytes(text)
    with pytest.raises(JobError, match=r"rows cannot be read, such as .* is saved"):
        train(folder, name, out=tmp_path / "out")


class Ranges(SimpleHTTPRequestHandler):
    def send_head(self):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return super().send_head()
        whole = Path(self.translate_path(self.path)).read_bytes()
        part = whole[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("kind", "streams"), [("jsonl", True), ("parquet", True), ("csv", False)])
@pytest.mark.sample(1)
def test_a_url_gives_the_run_of_the_file_and_its_secret_is_not_shown(folder, tmp_path, kind, streams, caplog):
    home = saved(tmp_path / "data", kind)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Ranges, directory=home)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/rows.{kind}?key=sesame"
        remote = train(folder, url, stream=streams, steps=5, out=tmp_path / "out")
        with pytest.raises(sw.ShardwrightError, match=r"absent\.csv cannot be read \(it is not found\)"):
            train(folder, url.replace(f"rows.{kind}", "absent.csv"))
        server.shutdown()
    assert remote.losses == train(folder, home, stream=streams, steps=5).losses
    assert "sesame" not in caplog.text + "".join(
        (tmp_path / "out" / x).read_text() for x in ("report.html", "README.md")
    )


def test_a_large_data_set_of_the_hub_is_read_from_its_files_and_never_fetched_whole(folder, tmp_path, monkeypatch):
    home, memory = saved(tmp_path / "data", "parquet"), fsspec.filesystem("memory")
    memory.pipe_file(url := f"memory://{tmp_path.name}/rows.parquet", Path(home, "rows.parquet").read_bytes())
    listed = SimpleNamespace(config=SimpleNamespace(data_files={"test": ["file:///absent"], "train": [url]}))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: listed)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert train(folder, "whalers/logs", steps=3).losses == train(folder, home, steps=3).losses
    assert train(folder, "whalers/logs:train[:50]").losses == train(folder, ROWS[:50]).losses


def test_tokenizing_says_how_long_is_left(folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(encoding, "PROGRESS_SECONDS", 0)
    train(folder, saved(tmp_path, "jsonl"), stream=False, steps=1)
    assert re.search(r"tokenizing .*: \d+%, 0:00:0\d left", caplog.text)


def test_a_url_whose_server_sends_no_ranges_is_downloaded(folder, tmp_path):
    home = saved(tmp_path / "data", "parquet")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with patch("shardwright.data.files.file.REQUEST_BYTES", 64):
            remote = train(folder, f"http://127.0.0.1:{server.server_port}/rows.parquet", steps=2)
        server.shutdown()
    assert remote.losses == train(folder, home, steps=2).losses


def test_a_late_row_that_a_view_cannot_read_is_left_out(folder, tmp_path, caplog):
    with streamed(name := saved(tmp_path / "data", "jsonl")) as data:
        late = numbers(data, range(data.end(1, 2 * len(data))))[-1]
    text = (file := Path(name, "rows.jsonl")).read_text()
    file.write_text(text.replace(f'"text": "<{late}>', f'"meta": "<{late}>'))
    assert train(folder, f"{file}#text=text").finished and "a row is left out" in caplog.text


def test_a_run_whose_length_grew_resumes(folder, tmp_path):
    chats = [{"messages": [user("Who?" + " who" * 30 * (n % 3 == 0)), assistant(f"{n}")]} for n in range(300)]
    name = str(written(tmp_path / "chats.jsonl", chats))
    short = patch.object(Blueprint, "length", lambda _, given: given or 16)
    with short, small_blocks(), patch.object(stream, "SEQUENCE_BYTES", 200):
        options = {"batch_size": 2, "out": tmp_path / "out", "dtype": "float32"}
        whole = sw.train(folder, name, steps=3, save_every=1, keep=0, **options)
        options |= {"resume_from": tmp_path / "out" / "checkpoint-1", "out": tmp_path / "again"}
        assert sw.train(folder, name, **options).losses == pytest.approx(whole.losses[1:])


def test_a_batch_may_be_larger_than_a_block(folder, tmp_path):
    assert train(folder, saved(tmp_path, "jsonl"), batch_size=150, packing=False, steps=3).finished


@pytest.mark.parametrize("streams", [True, False])
def test_eval_holds_out_the_same_rows_whether_or_not_the_run_streamed(folder, tmp_path, streams):
    name = saved(tmp_path / "data", "jsonl")
    run = train(folder, name, stream=streams, eval_fraction=5, steps=1, packing=False)
    with small_blocks():
        found = evaluate(folder, data=[name], eval_fraction=5, length=64, dtype="float32")
    assert found.figures["loss"] == pytest.approx(run.eval_figures[0]["loss"])
