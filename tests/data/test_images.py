"""Rows with images, in the forms that users have, give the tokens and the pixels of transformers' own processor."""

import base64
import io
import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer
from transformers.image_utils import load_image

import shardwright as sw
from shardwright.config.data import InMemory, PreviewOptions, Selection
from shardwright.data import corpus
from shardwright.data.images import files
from shardwright.families.vision.images import content, images_of, types_of
from shardwright.jobs.preview import preview
from shardwright.models.blueprint import Blueprint
from tests.support import online, processors
from tests.support.processors import answering, asking, picture


@pytest.fixture
def folder(tmp_path):
    """It has a.png and pictures/b.png, and is not the current one."""
    (tmp_path / "pictures").mkdir()
    picture(0).save(tmp_path / "a.png")
    picture(1, 24, 50).save(tmp_path / "pictures/b.png")
    return tmp_path


def written(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def read(model, source, length=999, answers_only=True, objective="sft", **options):
    blueprint, source = Blueprint.read(model), InMemory(source) if not hasattr(source, "suffix") else str(source)
    reading = replace(blueprint.reading(None, answers_only), objective=objective)
    data = corpus.read(Selection([source], **options), blueprint.tokenizer, reading, length, packing=None)
    return [document for index in range(len(data)) for document in data.documents(index)]


def ids_of(document):
    return np.maximum(document, ~document).tolist()


@pytest.mark.parametrize("kind", processors.FAMILIES)
def test_tokens_and_pixels_are_the_processors_and_only_answers_are_labels(with_processor, kind):
    model, images = with_processor(kind), [picture(0), picture(1, 24, 50), picture(2)]
    chats = [
        [asking(images[0]), answering("A whale.")],
        [
            asking("Is ", images[0], " or ", images[1], " larger?"),
            answering("The first."),
            asking(images[2], "And this?"),
            answering("A ship."),
        ],
    ]
    for messages, document in zip(chats, read(model, [{"messages": chat} for chat in chats]), strict=True):
        theirs, tokenizer = processors.inputs(model, messages), processors.processor(model).tokenizer
        assert ids_of(document) == theirs["input_ids"][0].tolist()
        first, *others = (image.inputs for image in images_of(document))
        assert torch.equal(first(*others)["pixel_values"], theirs["pixel_values"])
        trained = tokenizer.decode(document[document >= 0], skip_special_tokens=True)
        assert trained.replace(" ", "") == "".join(x["content"][0]["text"] for x in messages[1::2]).replace(" ", "")


def uri(file):
    return "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()


def test_every_form_of_a_row_gives_the_same_document(with_processor, folder):
    paths, answer = ["a.png", "pictures/b.png"], {"role": "assistant", "content": "Both."}
    text = {"type": "text", "text": "Which?"}

    def chat(*parts):
        return {"messages": [{"role": "user", "content": [*parts, text]}, answer]}

    plain = [{"role": "user", "content": "Which?"}]
    rows = [
        chat({"type": "image"}, {"type": "image", "text": None}) | {"images": paths},
        {"messages": [*plain, answer], "images": paths},
        {"prompt": plain, "completion": [answer], "Images": json.dumps(paths)},
        {"prompt": "Which?", "completion": "Both.", "images": [str(folder / path) for path in paths]},
        {"instruction": "<image><image>Which?", "input": "", "output": "Both.", "images": paths},
        {
            "conversations": [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "Both."}],
            "image": paths,
        },
        chat(*({"type": "image_url", "image_url": {"url": uri(folder / path)}} for path in paths)),
        chat({"type": "image", "path": paths[0]}, {"type": "image", "url": f"file://{folder / paths[1]}"}),
        chat(*({"type": "image", "source": {"type": "base64", "data": uri(folder / x).split(",")[1]}} for x in paths)),
        chat({"type": "image", "index": 1}, {"type": "image", "index": 0}) | {"images": paths[::-1]},
        chat(*({"image": path} for path in paths)) | {"images": paths},
        {"texts": [{"user": "Which?", "assistant": "Both.", "source": "x"}], "images": paths},
        ROW | {"image_urls": ["http://127.0.0.1:9/a.png"] * 2, "image_paths": paths},
    ]
    found = read(with_processor(), written(folder, *rows))
    stored = [{"bytes": (folder / path).read_bytes(), "path": "elsewhere.png"} for path in paths]
    table = datasets.Dataset.from_list([{"question": "Which?", "answer": "Both.", "images": stored}])
    table.cast_column("images", datasets.List(datasets.Image())).to_parquet(folder / "rows.parquet")
    found += read(with_processor(), folder / "rows.parquet")
    assert len(found) == len(rows) + 1 and len(set(map(content, found))) == 1 and len(images_of(found[0])) == 2
    (decoded,) = read(with_processor(), table.cast_column("images", datasets.List(datasets.Image())))
    assert torch.equal(*(images_of(x)[1].inputs()["pixel_values"] for x in (decoded, found[-1])))


@pytest.mark.parametrize("mode", ["turned", "RGBA", "P", "L", "I;16", "CMYK", "LA"])
def test_a_picture_comes_out_as_transformers_reads_it(tmp_path, mode):
    image, options = picture(0), {}
    if mode == "turned":
        (exif := Image.Exif())[0x0112] = 6
        options = {"exif": exif}
    image = image if mode == "turned" else image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    image.save(file := tmp_path / ("a.jpg" if mode in ("turned", "CMYK") else "a.png"), **options)
    ours = files.decoded(file.read_bytes(), "it", None)
    assert np.array_equal(ours, load_image(str(file))) and (ours.size == (28, 40)) == (mode == "turned")


def huge():
    Image.new("1", (10000, 9000)).save(data := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


ROW = {"question": "Which?", "answer": "Both."}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW | {"image": "gone.png"}, "gone.png is not a file"),
        (ROW | {"image": "rows.jsonl"}, "is not a picture"),
        (ROW | {"image": "cut.png"}, "cut.png is broken"),
        (ROW | {"image": 7}, "an image is 7"),
        (ROW | {"image": huge()}, "more than 80,000,000 pixels"),
        (ROW | {"image": "http://127.0.0.1:9/a.png"}, "or pass --fetch-images"),
        (ROW | {"question": "<image><image>", "image": "a.png"}, "has 1 image, and its messages have places for 2"),
        (ROW | {"question": "<|image_pad|>", "image": "a.png"}, "stands for an image's patch"),
        (ROW | {"question": "<|image_pad|>"}, "the row has no image"),
        (ROW | {"image": "a.png", "images": ["pictures/b.png"]}, "which differ"),
        (ROW | {"image": "~0.png"}, "~0.png is not a file"),
        (ROW | {"image": "[1] a.png"}, "a.png is not a file"),
        (ROW | {"file_name": "gone.png"}, "gone.png is not a file"),
        (ROW | {"question": "<image>Which?", "images": []}, "has <image> and the row has no image"),
        (ROW | {"question": "<image>Which?", "photo": "a.png"}, "photo is a picture"),
        (ROW | {"image_1": {"bytes": None, "path": "a.png"}}, "image_1 is a picture"),
        (ROW | {"videos": ["a.mp4"]}, "has videos"),
        ({"text": "A whale.", "image": "a.png"}, "beside a question or a chat"),
        (
            {"messages": [asking("Draw."), asking("x", None) | {"role": "assistant"}], "image": "a.png"},
            "an answer has an image",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "type 'input_audio'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_line(with_processor, folder, row, cause):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:900])
    with pytest.raises(sw.ShardwrightError, match=f"line 2: .*{cause}"):
        read(with_processor(), written(folder, ROW | {"image": "a.png"}, row))


def test_a_url_is_fetched_on_request_and_only_once(with_processor, folder):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        file = written(
            folder, ROW | {"image_url": f"http://127.0.0.1:{server.server_port}/a.png"}, ROW | {"image": "a.png"}
        )
        fetched, local = read(with_processor(), file, fetch_images=True)
    assert content(fetched) == content(local)
    assert torch.equal(*(images_of(x)[0].inputs()["pixel_values"] for x in (fetched, local)))


def test_a_changed_picture_is_read_again_or_stops_the_run_that_had_read_it(with_processor, folder):
    (before,) = read(with_processor(), file := written(folder, ROW | {"image": "a.png"}))
    picture(5, 20, 20).save(folder / "a.png")
    assert len(read(with_processor(), file)[0]) < len(before)
    with pytest.raises(sw.ShardwrightError, match="has changed since"):
        images_of(before)[0].inputs()


def test_a_cut_never_falls_inside_an_image_and_its_tokens_are_never_labels(with_processor):
    rows = [
        {
            "messages": [
                asking(picture(0), "This?"),
                answering("A whale."),
                asking(picture(1), "This?"),
                answering("No."),
            ]
        }
    ]
    (whole,) = read(with_processor("Idefics3"), rows, answers_only=False)
    places = np.flatnonzero(types_of(whole))
    assert (whole[places] < 0).all() and (np.delete(whole, places) >= 0).all()
    second = places[len(places) // 2 :]
    for length in (second[0] - 1, second[0] + 1, second[12], second[-1], second[-1] + 1):
        (cut,) = read(with_processor("Idefics3"), rows, length)
        assert len(images_of(cut)) == (1 + (length > second[-1])) == 2 * types_of(cut).sum() / len(places)


def test_max_pixels_shrinks_an_image_and_the_preview_shows_its_place_and_cost(with_processor, folder):
    file = written(folder, ROW | {"question": "Is <image> it?", "image": "a.png"}, ROW)
    whole, small = (
        preview(PreviewOptions.of({"model": with_processor(), "data": file, "max_pixels": x})) for x in (None, 400)
    )
    assert whole.images == small.images == 1 and 0 < small.image_tokens < whole.image_tokens
    assert (
        f"Is <|vision_start|>⟨image 1: {whole.image_tokens} tokens⟩<|vision_end|> it?" in whole.samples[0].parts[0][0]
    )


def test_a_model_with_no_towers_refuses_the_row(folder, tmp_path_factory):
    with pytest.raises(sw.ShardwrightError, match=r"line 1: .*this model takes none"):
        read(online.model_in(tmp_path_factory.mktemp("text")), written(folder, ROW | {"image": "a.png"}))


def test_the_cache_follows_each_of_two_equal_pictures_and_the_folder_of_a_linked_file(with_processor, folder):
    shutil.copy(folder / "a.png", folder / "twin.png")
    read(with_processor(), file := written(folder, ROW | {"image": "a.png"}, ROW | {"image": "twin.png"}))
    picture(5, 20, 20).save(folder / "twin.png")
    first, second = read(with_processor(), file)
    assert len(second) < len(first)
    (folder / "pictures/rows.jsonl").symlink_to(file)
    for name in ("a.png", "twin.png"):
        shutil.copy(folder / "twin.png", folder / "pictures" / name)
    assert content(read(with_processor(), folder / "pictures/rows.jsonl")[0]) == content(second)


@pytest.mark.parametrize(
    "own", [None, "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"]
)
def test_a_template_that_only_the_processor_has_gets_its_start_token_and_is_saved(with_processor, folder, own):
    model = shutil.copytree(with_processor("LlavaNext"), folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    template = tokenizer.chat_template.replace("bos_token", "''")
    start = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start[0][0]} $A", special_tokens=start)
    (model / "chat_template.jinja").unlink()
    tokenizer.chat_template = own
    tokenizer.save_pretrained(model)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    chats = [[asking(picture(0), "Where?"), answering("<box>1</box>")], [asking("Who?"), answering("I.")]]
    rows = [{"messages": chat} for chat in chats[: 1 if own else 2]]
    sw.train(model, rows, add_tokens=["<box>"], out=folder / "out", steps=1, dtype="float32", length=400)
    for source in (model, folder / "out"):
        for row, document in zip(rows, read(source, rows), strict=True):
            theirs = processors.inputs(source, row["messages"])["input_ids"][0].tolist()
            assert ids_of(document) == theirs and theirs.count(tokenizer.bos_token_id) == 1
    before, after = (processors.inputs(x, chats[0][:1], True)["input_ids"] for x in (model, folder / "out"))
    assert torch.equal(before, after)
