"""Episodes of several turns, on real templates. A script stands in for the model, which could not write a call."""

import asyncio
import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import shardwright as sw
from shardwright.data.chat.calls import CallSyntax
from shardwright.data.chat.messages import Call, Message
from shardwright.data.chat.template import Template
from shardwright.generate import sampler
from shardwright.generate.requests import Completion
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from tests.support import online, oracle, templates, tiny
from tests.support.equal import assert_close
from tests.support.online import lines, seen

pytestmark = pytest.mark.filterwarnings("ignore")
KEYS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "How long."}}
WEATHER = {
    "name": "get_weather",
    "description": "Tells.",
    "parameters": {"type": "object", "properties": KEYS, "required": []},
}
TOOLS, TYPES = [{"type": "function", "function": WEATHER}], {"get_weather": {"city": "string", "days": "integer"}}


def test_calls_are_read_back_from_the_real_templates():
    read, unread = [], []
    for name in templates.NAMES:
        source = templates.source(name)
        template = Template.probe(templates.tokenizer_for(source), source, {})
        asked, call = Message("user", "Rain?"), Call("get_weather", {"city": "007 São Paulo", "days": 12}, "call00001")
        text = template.attempt([asked, Message("assistant", "", calls=(call,))], tools=TOOLS).rpartition("Rain?")[2]
        if "São" not in text and "u00e3" not in text:
            continue
        if (syntax := CallSyntax.of(template, TOOLS)) is None:
            unread.append(name)
            continue
        prompt = template.attempt([asked], True, tools=TOOLS).rpartition("Rain?")[2]
        shared = re.split("<think>|</think>", prompt)[0]  # reasoning is taken out first
        said = text.removeprefix(shared).rpartition("</think>")[2] if text.startswith(shared) else text
        assert syntax.read(said, TYPES).calls == (replace(call, id=None),), name
        assert not syntax.read('It will rain. {"days": 3}', TYPES).calls, name
        assert not syntax.read(said[: said.index("007")], TYPES).calls, name
        read.append(name)
    assert len(read) >= 70 and not unread


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One.
        b: The other.
    """
    return a * b


async def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "done"


class Counter:
    def reset(self, level, **_):
        self.count = 10 * level
        return f" It is at {self.count}."

    def add(self, step: int) -> int:
        """Adds to the counter.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return self.count


def scripted(folder, name, script, **options):
    """`script(number, turn)` gives a turn as the model's text, with no stop. Log-probabilities are the model's own."""
    tokenizer = templates.tokenizer_for(templates.source(name))
    model = tiny.model("qwen3", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    control.gather("test", None)
    stop, rounds = tokenizer.convert_tokens_to_ids("<|eot_id|>" if "llama" in name else "<|im_end|>"), []

    def sample(state, asked, settings, listener):
        rounds.append(asked)
        for request in sampler.heard_here(state, asked):
            # Letter by letter where the tokenizer would join two line feeds, as a model may.
            parts = script(request.number, len(rounds) - 1).replace("\n\n", "\n\0\n").split("\0")
            ids, made = [*(x for part in parts for x in tokenizer(part).input_ids), stop], Completion()
            whole = torch.tensor([[*request.prompt.tolist(), *ids]])
            table = model(whole).logits[0, len(request.prompt) - 1 :].log_softmax(-1).detach()
            any(settings.stops.add(made, x, float(table[at, x]), request.limit) for at, x in enumerate(ids))
            listener(request, made)

    options = {"generations": 2, "batch_size": 2, "max_new_tokens": 400} | options
    with patch.object(sampler, "sample", sample):
        return seen(str(folder), online.rows()[:2], out=folder / "out", **options), rounds, tokenizer


HERMES = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
THOUGHT = "Hm.\n</think>\n\n"
XML = "<tool_call>\n<function=multiply>\n<parameter=a>\n6\n</parameter>\n<parameter=b>\n7\n</parameter>\n"
XML += "</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "call", "documents"),
    [
        ("qwen2_5", "So.\n\nNow.\n" + HERMES("multiply", '{"a": 6, "b": 7}'), 1),
        ("qwen2_5", HERMES("multiply", '{"a":6,"b":7}'), 2),  # the template writes its own spaces
        ("qwen3", "<think>\n" + THOUGHT + HERMES("multiply", '{"a": 6, "b": 7}'), 1),
        ("qwen3_5_think", THOUGHT + XML, 1),
        ("llama3_1", '{"name": "multiply", "parameters": {"a": 6, "b": 7}}', 1),
    ],
)
@pytest.mark.sample(1)
def test_training_sees_the_sampled_ids_and_never_learns_a_result(tmp_path, name, call, documents):
    def script(number, turn):
        return "No idea." if number else (call, "It is 42.")[turn]

    def reward(completions, **_):
        return [any(message["content"] == "42" for message in answer) for answer in completions]

    found, (_, later), tokenizer = scripted(tmp_path, name, script, tools=multiply, reward=reward)
    used, idle = found.episodes[0][0]
    assert [message["role"] for message in used.completion] == ["assistant", "tool", "assistant"]
    assert used.completion[0]["tool_calls"][0]["function"] == {"name": "multiply", "arguments": {"a": 6, "b": 7}}
    assert (len(used.documents), used.rewards, idle.rewards) == (documents, {"reward": 1}, {"reward": 0})
    drawn = np.concatenate([document.tokens[document.tokens >= 0] for document in used.documents])
    assert (
        tokenizer.decode(drawn, skip_special_tokens=False).replace(tokenizer.decode(drawn[-1:]), "")
        == call + "It is 42."
    )
    assert tokenizer.convert_tokens_to_ids("ĊĊ") not in drawn
    assert any(np.array_equal(used.documents[-1].ids[: len(x.prompt)], x.prompt) for x in later)
    assert "42" in tokenizer.decode(later[0].prompt[-80:])

    model, episodes = oracle.load(tmp_path), [x for group in found.episodes[0].values() for x in group]
    for one, document in ((x, document) for x in episodes for document in x.documents):
        ids, advantage = torch.tensor(document.ids).long(), (one.rewards["reward"] - 0.5) / (0.5**0.5 + 1e-4)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[document.tokens[1:] >= 0]
        (-advantage * logprobs.sum() / sum(x.length for x in episodes)).backward()
    for key, (_, grad) in found.updates[0][1].items():
        assert_close(grad, model.get_parameter(key).grad, key)


def test_each_episode_has_its_own_environment_on_one_rank(on_ranks, tmp_path):
    def main():
        def script(number, turn):
            return HERMES("add", f'{{"step": {number + 1}}}') if turn < 2 else "Done."

        found, rounds, tokenizer = scripted(tmp_path, "qwen2_5", script, environment=Counter, reward=None)
        assert any("It is at 10." in tokenizer.decode(request.prompt) for request in rounds[0])
        return {row: [x.rewards["Counter"] for x in group] for row, group in found.episodes[0].items()}

    assert on_ranks(2, main) == [{0: [2, 4], 1: [12, 14]}] * 2


def test_the_model_is_told_of_a_tool_that_fails_and_turns_and_tokens_have_limits(tmp_path):
    calls = [HERMES("multiply", '{"a": "__import__(1)"}'), HERMES("eval", "{}"), HERMES("wait", '{"seconds": 99}')]
    options = {"tools": [multiply, wait], "reward": lambda completions: [0, 1], "call_timeout": 0.3, "max_turns": 4}
    with patch.object(log, "warning") as warning:
        found, rounds, _ = scripted(
            tmp_path / "a", "qwen2_5", lambda _, turn: calls[turn % 3], max_new_tokens=999, **options
        )
    one = found.episodes[0][0][0]
    results = [message["content"] for message in one.completion if message["role"] == "tool"]
    assert [
        word in text for word, text in zip(["missing", "Tool eval not found", "took more"], results, strict=True)
    ] == [True] * 3
    assert (len(rounds), one.is_cut, lines(tmp_path / "a/out/metrics.jsonl")[0]["failed_tool_calls"]) == (4, True, 3)
    assert any("the tool wait took more" in x.args[0] and "for row 1" in x.args[0] for x in warning.call_args_list)
    found, rounds, _ = scripted(tmp_path / "b", "qwen2_5", lambda *_: calls[1], max_new_tokens=150, **options)
    assert all(x.is_cut and len(x.completion_ids) <= 150 for x in found.episodes[0][0]) and len(rounds) == 2


@pytest.mark.parametrize(
    ("tool", "data", "cause"),
    [
        (multiply, online.rows(), "row 1: the row has a list of tools, which this chat template drops"),
        (multiply, [{"prompt": "2 + 2 ="}], "tools need a conversation"),
        (lambda x: x, online.rows(), "give it type hints"),
    ],
)
def test_tools_that_the_model_could_not_use_are_refused(tmp_path, tool, data, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        seen(online.model_in(tmp_path), data, tools=tool)
