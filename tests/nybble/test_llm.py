"""Tools and reasoning in LLM.chat, which must prompt, enforce and parse as the server does."""

import contextlib
import io
import json
from types import SimpleNamespace

import pytest
import typer

from nybble import LLM, NybbleError
from nybble.cli.chat import chat
from nybble_server.engine.messages import Request
from nybble_server.worker.startup import loader
from tests.server.api.protocols.test_tools import BOTH, TOOLS, WRITTEN
from tests.server.api.scripted import scripted

HELLO = [{"role": "user", "content": "Hello"}]
THOUGHT = "<think>Hm, é.</think>Yes."


class ScriptedEngine:
    """Gives an LLM the answers that a scripted server gives."""

    def __init__(self, server):
        self.workers = SimpleNamespace(close=lambda: None)
        self.request = None  # the latest
        self._server = server

    def receive(self, message):
        if isinstance(message, Request):
            self.request = message

    def step(self):
        return SimpleNamespace(outputs=self._server.outputs(self.request))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a server and an LLM on one template, and returns them with the LLM's engine."""
    with contextlib.ExitStack() as stack:

        def start(template, markers="special", **settings):
            server = stack.enter_context(scripted(tmp_path, template, markers, **settings))
            engine = ScriptedEngine(server)
            monkeypatch.setattr(loader, "start_engine", lambda *_: (engine, server.ready))
            monkeypatch.setattr("nybble.locate.locate_model", lambda folder, *configs, verify: tmp_path)
            return server, LLM(tmp_path, **settings), engine

        yield start


def ask_both(server, llm, engine, messages, **fields):
    """The LLM's answer, after checking that the server asks the engine for the same and answers the same."""
    ours = llm.chat(messages, seed=1, **fields)
    theirs = server.openai.chat.completions.create(model="m", messages=messages, seed=1, **fields).choices[0]
    assert (engine.request.prompt, engine.request.params) == (server.request.prompt, server.request.params)
    assert (ours.text, ours.finish_reason) == (theirs.message.content or "", theirs.finish_reason)
    assert ours.reasoning == getattr(theirs.message, "reasoning", None)
    their_calls = [(len(c.id), c.function.name, c.function.arguments) for c in theirs.message.tool_calls or ()]
    assert [(len(call.id), call.name, call.arguments) for call in ours.tool_calls] == their_calls
    return ours


@pytest.mark.parametrize("template", WRITTEN)
def test_calls_and_their_results_go_there_and_back_as_through_the_server(start, template):
    server, llm, engine = start(template)
    server.say(WRITTEN[template][1])
    answer = ask_both(server, llm, engine, HELLO, tools=TOOLS)
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == BOTH
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")

    named = {"type": "function", "function": {"name": "weather"}}
    for choice in ({"tool_choice": named}, {"tool_choice": "required", "parallel_tool_calls": False}):
        assert len(ask_both(server, llm, engine, HELLO, tools=TOOLS, **choice).tool_calls) == 1
        assert engine.request.params.grammar is not None

    server.say("Sunny.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "21 degrees"} for call in answer.tool_calls]
    assert ask_both(server, llm, engine, [*HELLO, answer.message, *results], tools=TOOLS).text == "Sunny."
    assert "Zürich" in server.prompt and "21 degrees" in server.prompt


def test_reasoning_is_apart_from_the_text_and_goes_back_to_the_template(start):
    server, llm, engine = start("qwen3")
    server.say(THOUGHT)
    answer = ask_both(server, llm, engine, HELLO)
    assert (answer.reasoning, answer.text) == ("Hm, é.", "Yes.")
    assert "".join(llm.stream_chat("Hello")) == "Yes."
    assert ask_both(server, llm, engine, HELLO, max_tokens=2).text == ""

    server.say("No.")
    later = ask_both(server, llm, engine, [*HELLO, answer.message, *HELLO], reasoning_effort="none")
    assert later.reasoning is None and THOUGHT in server.prompt and server.prompt.endswith("</think>\n\n")
    list(llm.stream_chat([*HELLO, answer.message, *HELLO], reasoning_effort="none"))
    assert engine.request.prompt == server.request.prompt


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen3", "<think>Hm.</think>\n\nYes."),
        ("r1", "Hm.</think>Yes."),
        ("openai", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
    ],
)
def test_the_chat_command_marks_reasoning_and_does_not_send_it_back(
    start, tmp_path, monkeypatch, capsys, template, written
):
    server, _, engine = start(template)
    server.say(written)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    app = typer.Typer()
    app.command()(chat)
    app([str(tmp_path)], standalone_mode=False)
    assert capsys.readouterr().out == 2 * "<think>Hm.</think>\n\nYes.\n"
    prompt = server.tokenizer.decode(engine.request.prompt)
    assert "Yes." in prompt and "Hm." not in prompt


def test_the_parser_keywords_overrule_the_template(start):
    server, llm, engine = start("qwen3", "added", reasoning_parser="none", tool_call_parser="llama3_json")
    server.say(THOUGHT)
    assert ask_both(server, llm, engine, HELLO).text == THOUGHT == "".join(llm.stream_chat(HELLO))
    server.say(WRITTEN["llama3"][0])
    assert ask_both(server, llm, engine, HELLO, tools=TOOLS).tool_calls[0].name == "weather"
    with pytest.raises(NybbleError, match="--reasoning-parser cannot be 'r2'"):
        LLM("absent", reasoning_parser="r2")


def test_an_echoed_prompt_is_not_taken_for_reasoning(start):
    server, llm, _ = start("r1", "added")
    server.say("Hm.</think>Yes.")
    assert llm.chat("Hello").reasoning == "Hm."
    echoed = llm.chat("Hello", echo=True)
    assert echoed.reasoning is None and echoed.text.endswith(
        "Hello<|end|>\n<|start|>assistant\n<think>\nHm.</think>Yes."
    )


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, device="cpu", max_model_len=256)


def test_the_real_engine_holds_a_random_model_to_a_forced_call(llm):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    answer = llm.chat("a", tools=tools, tool_choice="required", seed=0, truncate_prompt_tokens=50)
    (call,) = answer.tool_calls
    assert (call.name, answer.finish_reason) == ("f", "tool_calls")
    assert json.loads(call.arguments) in ({"on": True}, {"on": False})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": [{"name": "f"}]}, "A tool is not valid. Write it as"),
        ({"tools": [print]}, "tools cannot be .* Give a list of"),
        ({"tools": [{"function": {"name": "a b"}}]}, "cannot be named 'a b'"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "template": {"tools": TOOLS}}, "given twice"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice is not valid. Use"),
        ({"tools": TOOLS, "echo": True}, "echo cannot be combined with tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"messages": [{"content": "a"}]}, "no role"),
        ({"messages": [{"role": "user", "content": 5}]}, "not text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "names no function"),
    ],
)
def test_a_bad_chat_is_refused_with_a_remedy(llm, keywords, message):
    with pytest.raises(NybbleError, match=message):
        llm.chat(**{"messages": HELLO} | keywords)


def test_a_stream_of_text_refuses_tools(llm):
    with pytest.raises(NybbleError, match="Use chat"):
        llm.stream_chat(HELLO, tools=TOOLS)


def test_a_model_that_asks_not_to_be_sampled_is_greedy_by_default(tiny_copy):
    (tiny_copy / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.7}')
    llm = LLM(tiny_copy)
    greedy = llm.generate("Once", max_tokens=20, temperature=0).token_ids
    assert llm.generate("Once", max_tokens=20).token_ids == greedy
    assert llm.generate("Once", max_tokens=20, temperature=1, seed=0).token_ids != greedy
