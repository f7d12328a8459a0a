"""Whatever a template drops or refuses, all of a conversation reaches the prompt."""

import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble import NybbleError
from nybble_server.text import tool_prompt
from nybble_server.text.conversation import Conversation, EarlierCall, Message
from nybble_server.text.dialects.llama3_json import Llama3Json
from nybble_server.text.prompt_builder import drop_oldest_turns
from tests.models import TEMPLATE, save_tokenizer
from tests.server.text.prompts import Prompts, calling, tool, turn

SHOW = "({{ m.role }}: {{ m.content }})"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
ALTERNATE = "{{ raise_exception('Alternate') if (m.role == 'user') != (loop.index0 is even) }}"


def loop(body, over="messages"):
    return "{% for m in " + over + " %}" + body + "{% endfor %}"


OTHERS = "messages if m.role != 'system'"
SYSTEM = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[INDEX].content }}"
TEMPLATES = {
    "the last system message": SYSTEM.replace("INDEX", "-1") + loop(SHOW, OTHERS),
    "the first system message": SYSTEM.replace("INDEX", "0") + TOOLS + loop(SHOW + CALLS, OTHERS),
    "no system message": loop(SHOW, OTHERS),
    "only alternating turns": loop(ALTERNATE + "{{ raise_exception('No') if m.role == 'system' }}" + SHOW),
    "no late system": TOOLS + loop("{{ raise_exception('Late') if m.role == 'system' and not loop.first }}" + SHOW),
    "the system message before a last user": TOOLS
    + loop(
        "{% if loop.last and m.role == 'user' %}" + SYSTEM.replace("INDEX", "0") + "{% endif %}" + SHOW + CALLS, OTHERS
    )
    + loop(ALTERNATE, "messages if m.role in ['user', 'assistant'] and not m.tool_calls"),
    "no results": TOOLS + loop(SHOW + CALLS, "messages if m.role != 'tool'"),
    "tools only in a message": loop(SHOW + "{{ m.tools }}<tool_call>"),
    "developer only as a word": "A developer made you." + loop(SHOW, "messages if m.role != 'developer'"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module", params=TEMPLATES)
def prompts(request, folder):
    return Prompts(folder, TEMPLATES[request.param])


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "call", "tool"]), min_size=1, max_size=7))
def test_any_order_of_turns_is_taken_and_nothing_is_lost(prompts, roles):
    messages = [
        calling("f", {"a": f"word{index}"}) if role == "call" else turn(role, f"word{index}")
        for index, role in enumerate(roles)
    ]
    prompt = prompts.text(messages, [tool("f", "word7")], documents=[{"text": "word8"}])
    assert sorted(re.findall(r"word(\d)", prompt)) == [*map(str, range(len(roles))), "7", "8"]


def test_turns_are_joined_only_where_the_template_needs_it(folder):
    messages = [turn("system", "a"), turn("developer", "b"), turn("user", "c"), turn("user", "d"), turn("system", "e")]
    assert Prompts(folder, loop(SHOW)).text(messages) == "(system: a)(system: b)(user: c)(user: d)(system: e)"
    assert Prompts(folder, TEMPLATES["the last system message"]).text(messages) == "a\n\nb\n\ne(user: c)(user: d)"
    assert Prompts(folder, TEMPLATES["only alternating turns"]).text(messages) == "(user: a\n\nb\n\ne\n\nc\n\nd)"


def test_a_template_that_refuses_every_arrangement_says_why(folder):
    with pytest.raises(NybbleError, match="Name a language"):
        Prompts(folder, "{{ raise_exception('Name a language') if not language }}" + TEMPLATE).text([turn("user", "a")])


def test_without_tools_in_the_template_results_are_listed_under_the_request(folder):
    prompts = Prompts(folder, loop(SHOW))
    flat = {"type": "object", "properties": {"a": {"type": "integer", "description": "How many"}}}
    nested = {"type": "object", "properties": {"b": {"enum": [1, 2]}}}
    tools = [tool("f", "Counts.", flat), tool("g", "Picks.", nested)]
    step = [calling("f", {"a": 1}, content="Wait."), turn("tool", "5", tool_call_id="1")]
    first, second = (prompts.text([turn("user", "Count."), *steps], tools) for steps in ([], step))
    assert "- f(a: integer (optional)): Counts. a: How many." in first and '{"b": {"enum": [1, 2]}}' in first
    assert second == first.removesuffix(")") + '\n\nResults so far:\nYou said: Wait.\nf({"a": 1}) returned: 5)'

    stuck = prompts.text([turn("user", "Count."), *step, *step], tools)
    assert "Counts." not in stuck and "Wait." not in stuck and stuck.count("returned: 5") == 2
    progress = [step[0], turn("tool", "6", tool_call_id="1")]
    assert "Counts." in prompts.text([turn("user", "Count."), *step, *progress], tools)


def test_the_tools_follow_the_examples_and_stay_in_place_for_later_turns(folder):
    prompts = Prompts(folder, loop(SHOW))
    tools = [tool("f", "Counts.")]
    messages = [turn("system", "Be brief."), turn("user", "Count.")]
    first = prompts.text(messages, tools)
    assert first.startswith("(system: Be brief.") and first.endswith("(user: Functions:\n- f(): Counts.\n\nCount.)")
    later = prompts.text([*messages, turn("assistant", "5"), turn("user", "Again.")], tools)
    assert later == first + "(assistant: 5)(user: Again.)"
    greeted = prompts.text([turn("assistant", "Hello."), turn("user", "Count.")], tools)
    assert greeted.endswith("(user: Functions:\n- f(): Counts.)(assistant: Hello.)(user: Count.)")


def test_the_oldest_turns_go_but_not_the_task_or_a_result_s_call():
    steps = [step for index in range(4) for step in (calling(content=f"c{index}"), turn("tool", f"r{index}"))]
    messages = [turn("system", "s"), turn("user", "old"), turn("assistant", "a"), turn("user", "task"), *steps]
    conversation = Conversation.from_openai(messages, template_variables={})

    def kept(most):
        shorter = drop_oldest_turns(conversation, lambda tried: len(tried.messages) <= most)
        return " ".join(message.content for message in shorter.messages)

    assert kept(12) == "s old a task c0 r0 c1 r1 c2 r2 c3 r3"
    assert kept(11) == "s task c0 r0 c1 r1 c2 r2 c3 r3"
    assert kept(7) == "s task c2 r2 c3 r3"
    assert kept(1) == "s task c3 r3"


def test_many_results_or_calls_grow_the_prompt_in_proportion():
    call = EarlierCall(id="1", name="f" * 100_000, arguments={})
    results = [Message(role="tool", content="r" * 100, tool_call_id="1")] * 9999
    tracemalloc.start()
    messages = [Message(role="assistant", content="", tool_calls=[call]), *results]
    told = [tool_prompt.results_in_text(messages)[1], *tool_prompt.fold_calls(messages)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [message.content.count("r" * 100) for message in told] == [9999, 9999] and peak_bytes < 10_000_000

    turns = Llama3Json().fit_to_template([Message(role="assistant", content="a" * 1000, tool_calls=[call] * 1000)])
    assert (len(turns), sum(len(message.content) for message in turns)) == (1000, 1000)
