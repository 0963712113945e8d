"""A run's page and its model card."""

import re
import shlex
import shutil
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

import shardwright as sw
from shardwright.config.report import ReportOptions
from shardwright.jobs.report import page
from tests.support import browser, cli, online, oracle
from tests.support.options import export
from tests.support.preferences import assistant, user, written

ROOT = Path(__file__).parents[2]
HOSTILE = '</pre><img src="x" onerror="document.title=1"><script>document.body.remove()</script>{{ 7*7 }} 鲸\x1b[2J'
ROWS = [
    {"messages": [user(HOSTILE), assistant("Ambergris <b>is</b> wax.")]},
    {"messages": [user("Hi"), assistant("Ho")]},
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of a model in the hub's cache, with secret names for all that is local."""
    home = tmp_path_factory.mktemp("secret")
    base = online.model_in(home / "models--whalers--pequod" / "snapshots" / "0123")
    Path(base, "README.md").write_text("---\nlicense: mit\nbase_model: other/older\n---\n")
    sets = [str(written(home / name, ROWS)) for name in ("secret<i>.jsonl", "secret_b.jsonl")]
    options = {
        "eval_data": sets,
        "steps": 4,
        "eval_every": 2,
        "max_new_tokens": 4,
        "metric": "exact_match",
        "save_every": 4,
    }
    reports = [
        sw.train(base, sets[0], out=home / "a", learning_rate=0.01, dtype="float32", **options),
        sw.train(
            base,
            sets[0],
            out=home / "b",
            learning_rate=0.02,
            lora=2,
            run_name="<u>secret</u>",
            keep_best=True,
            best_by="secret_b/loss",
            **options,
        ),
    ]
    return home, reports


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def assert_shows_text_as_text(found):
    assert HOSTILE.replace("\x1b", "\\x1b") in found.texts and "Ambergris <b>is</b> wax." in found.texts
    assert (
        not {"img", "script", "b", "i", "u", "link", "iframe"} & set(found.tags)
        and not {"src", "href"} & found.attributes
    )


def test_the_page_has_the_figures_the_samples_the_warnings_and_the_command(runs):
    home, (report, _) = runs
    assert_shows_text_as_text(found := Page((home / "a" / "report.html").read_text()))
    row = found.texts.index("secret_b/loss")
    assert found.texts[row + 1 : row + 3] == [f"{report.eval_figures[step]['secret_b/loss']:.4g}" for step in (0, 4)]
    assert any(text.startswith("before") for text in found.texts) and any(
        text.startswith("after 4 steps") for text in found.texts
    )
    assert any("2 of the 2 documents" in text for text in found.texts) and found.tags.count("figure") >= 6
    assert any(text.startswith("shardwright train") and "--learning-rate 0.01" in text for text in found.texts)


def test_runs_are_set_side_by_side_with_the_options_that_differ(runs, tmp_path):
    home, reports = runs
    found = cli.report("report", home / "a", home / "b", cwd=tmp_path)
    assert found["options"]["learning_rate"] == [0.01, 0.02] and "steps" not in found["options"]
    assert found["figures"]["loss"] == [report.eval_figures[4]["loss"] for report in reports]
    assert_shows_text_as_text(shown := Page((tmp_path / "comparison.html").read_text()))
    assert shown.texts[shown.texts.index("--lora") :][:3] == ["--lora", "\N{EN DASH}", "2"]


def test_a_run_with_a_reward_leaves_the_other_runs_their_held_out_loss(runs, tmp_path):
    options = {"objective": "grpo", "reward": online.brevity, "eval_data": online.rows(["Who?"]), **online.SMALL}
    sw.train(runs[0] / "a", online.rows(), out=tmp_path / "reinforced", **options)

    def losses(*folders):
        page.report(ReportOptions(runs=list(folders), out=(file := tmp_path / f"{len(folders)}.html")))
        figures = file.read_text().split("<figcaption>")[1:]
        return next(figure.count("<g class") for figure in figures if figure.startswith("loss<"))

    assert losses(runs[0] / "a", tmp_path / "reinforced") == losses(runs[0] / "a") + 1 > 2


@pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed")
def test_a_browser_shows_the_same_with_no_network(runs, tmp_path):
    page.report(ReportOptions(runs=[runs[0] / "a", runs[0] / "b"], out=(file := tmp_path / "both.html")))
    # Without its policy, so that what is tested is that nothing would run.
    text = re.sub("<meta http-equiv[^>]*>", "", file.read_text())
    probe = "<script>document.title = [...document.querySelectorAll('figure polyline')]"
    probe += ".every(x => x.getBoundingClientRect().width > 9)"
    file.write_text(text.replace("</body>", probe + "; document.currentScript.remove()</script>"))
    assert_shows_text_as_text(found := Page(browser.opened(file, "--dump-dom")))
    assert found.texts[0] == "true"


def test_a_run_of_an_earlier_release_and_the_stored_sample_get_a_page(tmp_path):
    stored = ROOT / "tests" / "stored"
    found = page.report(
        ReportOptions(runs=[stored / "runs-2" / "run", stored / "run-records-1"], out=tmp_path / "p.html")
    )
    assert (
        None not in found.figures["loss"]
        and "It ended, and saved the model of step 2." in (tmp_path / "p.html").read_text()
    )


def test_the_users_own_page_and_readme_stay(folder_of, tmp_path):
    for name in ("report.html", "README.md"):
        (tmp_path / name).write_text("mine")
    sw.train(folder_of(), "random", length=8, steps=1, out=tmp_path, overwrite=True)
    assert [(tmp_path / name).read_text() for name in ("report.html", "README.md")] == ["mine", "mine"]
    with pytest.raises(sw.ShardwrightError, match="is not one of our reports"):
        page.report(ReportOptions(runs=[tmp_path]))


def test_each_output_has_a_card_with_nothing_local_in_it(runs):
    home, reports = runs
    export(home / "b", home / "merged", merge=True)
    export(home / "a" / "checkpoint-4", home / "exported")
    sw.quantize(home / "a", method="rtn", group_size="channel", out=home / "small")
    sw.save(sw.load(home / "a"), home / "saved")
    relations = {
        "a": "finetune",
        "b": "adapter",
        "merged": "finetune",
        "exported": "finetune",
        "small": "quantized",
        "saved": "finetune",
    }
    for name, relation in relations.items():
        card = ModelCard.load(home / name / "README.md")
        assert (card.data.base_model, card.data.license, card.data.base_model_relation) == (
            "whalers/pequod",
            "mit",
            relation,
        )
        assert "shardwright train MODEL --data DATA" in card.text and not re.search("secret|Ambergris|/tmp", str(card))
        if name not in ("small", "saved"):
            loss = reports[name in ("b", "merged")].eval_figures[4]["loss"]
            assert f"| held out loss | {loss:.6g} |" in card.text
    assert "shardwright quantize MODEL --out OUT --method rtn" in (home / "small" / "README.md").read_text()


def test_the_docs_line_uploads_a_whole_model_and_none_of_the_runs_records(runs, tmp_path):
    (line,) = re.findall(r"^hf upload .*", (ROOT / "docs" / "output.md").read_text(), re.M)
    words, out = shlex.split(line), runs[0] / "a"
    left_out = [word for before, word in pairwise(words) if before == "--exclude"]
    for name in filter_repo_objects(
        [str(x.relative_to(out)) for x in out.rglob("*") if x.is_file()], ignore_patterns=left_out
    ):
        assert not re.search(b"secret|Ambergris", shutil.copy(out / name, tmp_path / name).read_bytes()), name
    assert (tmp_path / "README.md").exists() and oracle.load(tmp_path)
