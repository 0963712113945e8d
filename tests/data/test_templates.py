"""Labels under every real chat template. The oracles are transformers' own rendering, and TRL's marked twins."""

import json
import re
from itertools import groupby

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from shardwright.errors import ShardwrightError
from tests.support import templates
from tests.support.templates import MARKER, call, labelled, result, say, tool

ASK, AGAIN, DONE = say("user", "QUESTION"), say("user", "QUESTION again"), say("assistant", "REPLY 2")
TIDE, WIND = call("tide", port="ARGUMENT 1"), call("wind", port="ARGUMENT 2")
RESULTS = [result("tide", "RESULT 1"), result("wind", "RESULT 2")]
CHATS = {
    "plain": [ASK, say("assistant", "REPLY 1"), AGAIN, DONE],
    "letters": [say("user", "a"), say("assistant", "a"), say("user", "t"), say("assistant", "t")],
    "echo": [say("user", "user"), say("assistant", "assistant"), say("user", "assistant"), say("assistant", "user")],
    "spaces": [say("user", " QUESTION\n"), say("assistant", "REPLY 1\n\n"), AGAIN, say("assistant", "REPLY 2 ")],
    "system": [say("system", "INSTRUCTION"), ASK, say("assistant", "REPLY 1"), AGAIN, DONE],
    "inline reasoning": [ASK, say("assistant", "<think>\nTHOUGHT 1\n</think>\n\nREPLY 1")],
    "field reasoning": [ASK, say("assistant", "REPLY 1", reasoning_content="THOUGHT 1")],
    "earlier reasoning": [
        ASK,
        say("assistant", "REPLY 1", reasoning_content="THOUGHT 1"),
        AGAIN,
        say("assistant", "REPLY 2", reasoning_content="THOUGHT 2"),
    ],
    "last call": [ASK, say("assistant", "", tool_calls=[TIDE])],
    "call": [ASK, say("assistant", "", tool_calls=[TIDE]), RESULTS[0], DONE],
    "call with text": [ASK, say("assistant", "REPLY 1", tool_calls=[TIDE]), RESULTS[0], DONE],
    "call with reasoning": [
        ASK,
        say("assistant", "", reasoning_content="THOUGHT 1", tool_calls=[TIDE]),
        RESULTS[0],
        DONE,
    ],
    "parallel calls": [ASK, say("assistant", "", tool_calls=[TIDE, WIND]), *RESULTS, DONE, AGAIN, DONE],
}
WRITTEN, GIVEN = r"(?:REPLY|THOUGHT|ARGUMENT) \d", r"QUESTION|INSTRUCTION|RESULT \d|Looks it up"
REWRITTEN = ("gemma4_v10", "olmo3_instruct")  # whose twins give another text for every chat
POPULAR = ("qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm5", "deepseekv3", "nemotron_3_nano", "smolvlm")
MODES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]


def row_of(chat):
    return {"messages": chat} | ({"tools": [tool("tide"), tool("wind")]} if "tool_calls" in str(chat) else {})


def rendered(source, row, **options):
    """By transformers alone. The text, and where the template's own marks say that the answers are."""
    options |= {"chat_template": source, "tools": row.get("tools"), "bos_token": "<s>", "eos_token": "</s>"}
    try:
        texts, spans = render_jinja_template([row["messages"]], **options)
    except Exception:
        return "", []
    return texts[0], spans[0] if spans else []


def spelled_for(source, chat):
    if "QUESTION" in rendered(source, {"messages": [ASK]})[0]:
        return chat
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]


def each(names):
    return [pytest.param(name, marks=() if name in POPULAR else pytest.mark.thorough) for name in names]


def can_express(source, row):
    """Whether any of the usual spellings of the chat gives a text with its tools, its calls and their results."""
    first = row["messages"][:2]
    if len(row["messages"]) > 2 and not can_express(source, row | {"messages": first}):  # with what the call says
        return False
    text = json.dumps(row["messages"])
    strings = re.sub(r'"arguments": (\{.*?\})', lambda found: f'"arguments": {json.dumps(found[1])}', text)
    spellings = [text, strings, strings.replace('"content": ""', '"content": null')]
    spellings += [text.replace('"role": "tool"', f'"role": "{role}"') for role in ("ipython", "environment")]
    needed = ["Looks it up", *re.findall(WRITTEN if row["messages"] == first else r"(?:ARGUMENT|RESULT) \d", text)]
    texts = (rendered(source, row | {"messages": json.loads(spelling)})[0] for spelling in spellings)
    return any(found and all(word in found for word in needed) for found in texts)


def answers_of(document):
    """Where each trained stretch starts, and its text."""
    found, at = [], 0
    for text, trained in document:
        found += [(at, text)] if trained else []
        at += len(text)
    return found


def test_the_real_templates_are_installed():
    assert len(templates.NAMES) >= 108


@pytest.mark.parametrize("name", templates.NAMES)
def test_what_the_model_must_write_is_trained_on_and_nothing_else(name):
    source = templates.source(name)
    for kind, chat in CHATS.items():
        try:
            documents, warnings = labelled(templates.tokenizer_for(source), row := row_of(chat))
        except ShardwrightError:
            assert "call" in kind, kind
            assert not can_express(source, row), kind
            continue
        assert len(documents) == 1 or "reasoning" in kind or kind == "call with text", kind
        text, answers = str(documents), [answer for document in documents for answer in answers_of(document)]
        trained = "\0".join(answer for _, answer in answers)
        assert not re.search(GIVEN, trained), kind
        for word in re.findall(f"{WRITTEN}|{GIVEN}", json.dumps(row)):
            assert word in text if re.match(GIVEN, word) else word in trained, (kind, word)
            assert len(documents) > 1 or re.match(GIVEN, word) or text.count(word) == trained.count(word), (kind, word)
        # Each answer is one stretch, through a marker. Gemma 4 puts the text of a call after its result.
        expected = sum(message["role"] == "assistant" for message in chat)
        expected += any("one call at a time" in warning for warning in warnings)
        if not (kind == "call with text" and "gemma" in name):
            assert len(answers) == expected, kind
            assert all(re.search(f"({MARKER})$", answer) for _, answer in answers), kind
        for (_, answer), message in zip(answers, chat[1::2], strict=False):
            if kind in ("letters", "echo"):
                assert re.sub(rf"{MARKER}| to=user|\s|final", "", answer) == message["content"], kind


@pytest.mark.parametrize("name", each(templates.NAMES))
def test_an_answer_starts_where_its_generation_prompt_ends(name):
    """Where the text is the template's own, and it starts as the generation prompt does."""
    source, checked = templates.source(name), 0
    for kind in ("plain", "letters", "field reasoning", "call"):
        chat = spelled_for(source, CHATS[kind])
        if kind == "call" and not all(word in rendered(source, row_of(chat))[0] for word in ("ARGUMENT", "Looks it")):
            continue
        (document,), _ = labelled(templates.tokenizer_for(source), row_of(CHATS[kind]))
        text, (start, _) = "".join(part for part, _ in document), answers_of(document)[-1]
        before = row_of(chat) | {"messages": chat[:-1]}
        prompts = [rendered(source, before, add_generation_prompt=True, **mode)[0] for mode in MODES]
        if fitting := [prompt for prompt in prompts if prompt and text.startswith(prompt)]:
            shared = text[len(fitting[0]) - 1 :].startswith("\n\n")  # one token, which the prompt has begun
            assert start == len(fitting[0]) + shared, kind
            checked += 1
        if kind in ("plain", "letters"):
            whole = rendered(source, row_of(chat))[0]
            assert re.fullmatch(f"({MARKER})?", text.removeprefix(whole)), kind  # GLM's stop is added
    assert checked


def why_we_train_on(difference, name, kind):
    """Which the twin does not. None if there is no reason."""
    if name in ("laguna", "laguna_v2", "qwen3_5_nothink") and "reasoning" in kind and "</think>" in difference:
        return "thinking is off by default, so the twin takes reasoning for prompt. We turn it on for such a row"
    if name == "diffusion_gemma" and difference == "<|turn>model\n":
        return "after a tool's result the generation prompt is empty, so the model must write its own header"
    return None


def why_we_leave_out(difference, before, prompts, stops):
    """Which the twin trains on. None if there is no reason."""
    if before.endswith(stops) and difference.strip() in ("", "</s>"):
        return "generation has stopped by then"
    if any(prompt.endswith(difference) for prompt in prompts):
        return "the generation prompt gives this, so the model never writes it"
    return None


@pytest.mark.parametrize("name", each(name for name in templates.NAMES if templates.source(f"{name}_training")))
def test_labels_are_those_of_the_marked_twin_or_there_is_a_reason(name):
    source, twin = templates.source(name), templates.source(f"{name}_training")
    tokenizer, compared = templates.tokenizer_for(source), 0
    prompts = [rendered(source, {"messages": [ASK]}, add_generation_prompt=True, **mode)[0] for mode in MODES]
    for kind, chat in CHATS.items():
        theirs, spans = rendered(twin, row_of(spelled_for(source, chat)), return_assistant_tokens_mask=True)
        if not theirs or ("call" in kind and not can_express(source, row_of(chat))):
            continue
        (document, *others), _ = labelled(tokenizer, row_of(chat))
        text = "".join(part for part, _ in document)
        if others or not re.fullmatch(f"({MARKER})?", text.removeprefix(theirs)):
            continue
        ours = [trained for part, trained in document for _ in part]
        marked = [any(start <= at < stop for start, stop in spans) for at in range(len(text))]
        stops = tuple(m[1] for _, answer in answers_of(document) if (m := re.search(f"({MARKER})$", answer)))
        at = 0
        for (mine, yours), run in groupby(zip(ours, marked, strict=True)):
            before, difference = text[:at], text[at : (at := at + len(list(run)))]
            if mine and not yours:
                assert why_we_train_on(difference, name, kind), (kind, difference)
            if yours and not mine:
                assert why_we_leave_out(difference, before, prompts, stops), (kind, difference)
        compared += 1
    assert compared or name.startswith(REWRITTEN)
