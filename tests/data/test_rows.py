"""What a row's fields mean. ⟦ ⟧ marks what is trained on."""

import json

import pytest

from shardwright.data.chat.template import Template
from shardwright.errors import ShardwrightError
from tests.support import templates
from tests.support.templates import bracketed, call, labelled, result, say

TOY = templates.tokenizer_for(
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
    "<system><user><assistant><tool><call><end>",
)
QWEN = templates.tokenizer_for(templates.source("qwen3_5_think"))
Q, A = say("user", "Q"), say("assistant", "A")
SIMPLE = "<user>Q<end><assistant>⟦A<end>⟧"
SECOND_ONLY = "<user>P<end><assistant>B<end>" + SIMPLE
EARLIER = [say("user", "P"), say("assistant", "B")]
CALLED = '<user>Q<end><assistant>⟦<call>tide{"port": "Hull"}<end>⟧<tool>R<end><assistant>⟦A<end>⟧'
BARE = {"name": "tide", "arguments": {"port": "Hull"}}
QUOTED = {"name": "tide", "arguments": '{"port": "Hull"}'}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [Q, say("assistant", [{"type": "text", "value": "A"}])]}, SIMPLE),
        ({"messages": json.dumps([Q, A]), "text": ""}, SIMPLE),
        ({"text": json.dumps([Q, A])}, SIMPLE),
        ({"prompt": "Q", "completion": [A]}, SIMPLE),
        ({"prompt": json.dumps([Q]), "completion": json.dumps([A]), "label": "True"}, SIMPLE),
        ({"messages": [EARLIER[0], say("assistant", "B", weight=0), Q, A | {"weight": 1}]}, SECOND_ONLY),
        ({"messages": [EARLIER[0], say("assistant", "B", train=False), Q, A]}, SECOND_ONLY),
        ({"prompt": [*EARLIER, Q], "completion": [A]}, SECOND_ONLY),
        ({"chosen": [*EARLIER, Q, A], "prompt": "P"}, SECOND_ONLY),
        ({"instruction": "Q", "output": "A", "history": [["P", "B"]]}, "<user>P<end><assistant>⟦B<end>⟧" + SIMPLE),
        ({"instruction": "P", "context": "Q", "response": "A"}, SIMPLE.replace("Q", "P\n\nQ")),
        ({"instruction": "Q", "output": "A", "system": "S"}, "<system>S<end>" + SIMPLE),
        (
            {"messages": [Q, A, A, say("user", ""), say("assistant", "")]},
            SIMPLE + "<assistant>⟦A<end>⟧<user><end><assistant>⟦<end>⟧",
        ),
        ({"messages": [A, Q]}, "<assistant>⟦A<end>⟧<user>Q<end>"),
        ({"messages": [Q, say("assistant", None, tool_calls=[{"function": QUOTED}]), say("tool", "R"), A]}, CALLED),
        ({"messages": [Q, say("assistant", None, function_call=QUOTED), say("function", "R"), A]}, CALLED),
        (
            {
                "conversations": [
                    {"from": role, "value": value}
                    for role, value in (
                        ("human", "Q"),
                        ("function_call", json.dumps(BARE)),
                        ("observation", "R"),
                        ("gpt", "A"),
                    )
                ]
            },
            CALLED,
        ),
        (
            {
                "messages": [
                    Q,
                    say("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
                    say("user", [{"type": "tool_result", "tool_use_id": "1", "content": "R"}]),
                    A,
                ]
            },
            CALLED,
        ),
        ({"input_ids": [64, 65, 66], "completion_mask": [0, 1, 1], "assistant_masks": [0, 0, 1]}, "ab⟦c⟧"),
    ],
    ids=lambda value: None if isinstance(value, str) else json.dumps(value)[:60],
)
def test_a_row_is_trained_on_what_its_fields_say(row, expected):
    assert bracketed(TOY, row) == [expected]
    assert labelled(TOY, row)[1] == []


@pytest.mark.parametrize("borders", [{"position_ids": [0, 1, 0, 1, 2]}, {"seq_lengths": [2, 3]}])
def test_a_row_that_is_packed_already_stays_several_documents(borders):
    assert bracketed(TOY, {"input_ids": [64, 65, 66, 67, 68]} | borders) == ["⟦ab⟧", "⟦cde⟧"]


def test_a_weight_of_zero_holds_when_all_tokens_are_trained():
    row = {"messages": [Q, A | {"weight": 0}, Q, A]}
    assert bracketed(TOY, row, answers_only=False) == ["⟦<user>Q<end><assistant>⟧A<end>⟦<user>Q<end><assistant>A<end>⟧"]


@pytest.mark.parametrize(
    ("row", "documents", "warning"),
    [
        ({"messages": [Q, A], "label": False}, 0, "label says that it is not to be learned"),
        ({"prompt": "Q", "completion": "A", "kto_tag": "false"}, 0, "kto_tag says"),
        ({"text": "A", "label": False}, 0, "label says"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 1, "the field rejected is not read"),
        ({"messages": [Q | {"weight": 1}, A]}, 1, "another message has a weight of 1"),
        ({"messages": [say("user", "<end>"), A]}, 1, "a message holds <end>"),
    ],
)
def test_a_field_that_is_not_honoured_is_reported(row, documents, warning):
    found, (said,) = labelled(TOY, row)
    assert len(found) == documents
    assert warning in said


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (A | {"weight": 0.5}, "has the weight 0.5"),
        (A | {"train_detail": [{"begin_offset": 0}]}, "train_detail"),
        (say("assistant", [{"type": "image"}]), "an answer has an image"),
        (say("assistant", None, tool_calls=[{"name": "tide", "arguments": "{port"}]), "arguments is not valid JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused(answer, message):
    with pytest.raises(ShardwrightError, match=message):
        labelled(TOY, {"messages": [Q, answer]})


def test_a_document_for_each_turn_is_what_the_model_saw_and_wrote():
    first, second, third = (say("assistant", f"A{n}", reasoning_content=f"R{n}") for n in (1, 2, 3))
    chat = [Q, first, Q, second | {"tool_calls": [call("tide")]}, result("tide", "T"), third]
    one, rest = bracketed(QWEN, {"messages": chat}, per_turn=True)
    prompts = [QWEN.apply_chat_template(chat[:n], add_generation_prompt=True, tokenize=False) for n in (1, 3, 5)]
    assert one == prompts[0] + "⟦R1\n</think>\n\nA1<|im_end|>⟧\n"
    # The template rewrites nothing between a call and its answer, so those two share a document.
    assert rest.startswith(prompts[1] + "⟦R2\n")
    assert rest.replace("⟦", "", 1).replace("⟧", "", 1) == prompts[2] + "⟦R3\n</think>\n\nA3<|im_end|>⟧\n"
    assert labelled(QWEN, {"messages": chat}, per_turn=True)[1] == []
    assert bracketed(QWEN, {"messages": chat}) == [one, rest]
    assert len(bracketed(QWEN, {"messages": [Q, A, Q, third]})) == 1  # nothing of an earlier answer is lost


def test_a_rows_own_template_options_are_passed_and_a_tag_that_the_template_looks_for_is_still_seen():
    (text,) = bracketed(QWEN, {"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": False}})
    assert text.endswith("<think>\n\n</think>\n\n⟦A<|im_end|>⟧\n")
    chat = [Q, say("assistant", "B", reasoning_content="R"), say("user", "<tool_response>T</tool_response>"), A]
    (text,) = bracketed(QWEN, {"messages": chat})
    assert "<think>\n⟦R\n</think>\n\nB<|im_end|>⟧" in text


def test_the_text_is_the_templates_own_where_it_looks_into_a_message():
    tokenizer = templates.tokenizer_for(
        "{% for m in messages %}<{{ m.role }}>{{ 'Loudly: ' if m.content.endswith('!') }}{{ m.content }}<end>"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}",
        "<user><assistant><end>",
    )
    assert bracketed(tokenizer, {"messages": [say("user", "Go on!"), say("assistant", "No way!"), Q, A]}) == [
        "<user>Loudly: Go on!<end><assistant>⟦Loudly: No way!<end>⟧" + SIMPLE
    ]


def test_a_template_with_no_stop_ends_the_last_answer_with_the_tokenizers():
    tokenizer = templates.tokenizer_for(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert bracketed(tokenizer, {"messages": [Q, A, Q, A]}) == [
        "user: Q\nassistant:⟦ A\n⟧user: Q\nassistant:⟦ A</s>⟧\n"
    ]


def test_a_chat_is_rendered_twice_however_many_turns_it_has(monkeypatch):
    labelled(QWEN, {"messages": [Q, A]})
    rendered, real = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda self, chat, *rest: rendered.append(len(chat)) or real(self, chat, *rest)
    )
    (document,), _ = labelled(QWEN, {"messages": [Q, A] * 300})
    assert sum(trained for _, trained in document) == 300
    assert rendered == [600, 600]
