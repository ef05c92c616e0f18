"""What reaches a chat template."""

import numpy as np
import pytest

from lockstep import SamplingParams
from lockstep.api.text.chat import ChatRenderer

PARTS = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)
EITHER = (
    "{% for m in messages %}{% if m.content is string %}({{ m.content }}){% else %}"
    "{% for part in m.content %}[{{ part['text'] }}]{% endfor %}{% endif %}{% endfor %}"
)
BY_ROLE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ '(' + m.content + ')' }}"
    "{% else %}[{{ m.content[0].text }}]{% endif %}{% endfor %}"
)
MESSAGES = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
]


def prompt(llm, messages, **options):
    [result] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)
    return result.error or result.prompt


@pytest.mark.parametrize(
    ("template", "format", "text"),
    [
        (PARTS, "auto", "[s][a][b]"),
        (BY_ROLE, "auto", "(s)[a]"),
        (EITHER, "auto", "(s)(a\nb)"),
        (EITHER, "string", "(s)(a\nb)"),
        (EITHER, "openai", "[s][a][b]"),
    ],
)
def test_a_template_gets_content_in_the_form_that_it_reads(llm, template, format, text):
    assert (
        prompt(llm, MESSAGES, chat_template=template, chat_template_content_format=format) == text
    )
    assert ChatRenderer(llm.get_tokenizer(), template, None, format).render(MESSAGES) == text


def test_an_unknown_content_format_is_refused(llm):
    with pytest.raises(ValueError, match="auto, string, openai"):
        prompt(llm, MESSAGES, chat_template_content_format="parts")


def test_messages_may_come_in_arrays(llm):
    boxed = [{"role": np.str_(m["role"]), "content": np.array(m["content"])} for m in MESSAGES]
    assert prompt(llm, np.array(boxed)) == prompt(llm, MESSAGES)


def test_tools_that_a_template_drops_are_logged_once(llm, caplog):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": tools}]
    knowing = "{{ tools | tojson }}{{ messages[-1].tool_calls | tojson }}"
    ChatRenderer(llm.get_tokenizer(), knowing, None).render(messages, tools=tools)
    assert not caplog.messages
    ignoring = ChatRenderer(llm.get_tokenizer(), None, None)
    for _ in range(2):
        ignoring.render(messages, tools=tools)
    first, second = caplog.messages
    assert "request's tools out" in first and "request's tool_calls out" in second


def test_a_format_goes_on_from_a_prefilled_message(llm):
    messages = [*MESSAGES, {"role": "assistant", "content": "ye"}]
    params = SamplingParams(structured_outputs={"choice": ["yes", "no"]})
    options = {"continue_final_message": True, "add_generation_prompt": False, "use_tqdm": False}
    [result] = llm.chat(messages, params, **options)
    assert result.outputs[0].text == "s"
    assert [verdict.status for verdict in llm.verify(result)] == ["verified"]
