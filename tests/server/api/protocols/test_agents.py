"""Whole loops in the shapes that Codex, Claude Code, opencode and LangChain send, through the official SDKs."""

import json
import logging

import anthropic
import openai
import pydantic
import pytest

from tests.server.api.scripted import scripted

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PIXEL = "data:image/png;base64,AAAA"
PATCH = '*** Begin Patch\n*** Add File: a.txt\n+"é"\n*** End Patch'
LEFT_OUT = "[Left out, because only text can be read:"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3") as model:
        yield model


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_order(prompt, *texts):
    position = 0
    for text in texts:
        position = prompt.index(text, position)
    return True


def typed(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


CODEX = {
    "model": "m",
    "instructions": "You edit code.",
    "tools": [
        {"type": "function", "name": "view_image", "description": "Shows one.", "strict": False, "parameters": PATH},
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'},
        },
        {
            "type": "namespace",
            "name": "mcp__docs",
            "description": "The manuals.",
            "tools": [{"type": "function", "name": "read", "parameters": PATH}],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a thread",
    "text": {"verbosity": "low"},
}


def test_codex_calls_each_kind_of_tool_and_goes_on(model, caplog):
    history = [typed("developer", "Stay in the sandbox."), typed("user", "<cwd>/src</cwd>"), typed("user", "Fix it.")]
    calls = [call("apply_patch", input=PATCH), call("mcp__docs.read", path="a"), call("view_image", path="b")]
    model.say("<think>Hm.</think>" + "\n".join(calls))
    with caplog.at_level(logging.INFO):
        events = list(model.openai.responses.create(**CODEX, input=history, stream=True))
    assert "web_search" in caplog.text and "web_search" not in model.prompt
    assert in_order(model.prompt, "Begin Patch", "The manuals.", "You edit code.", "short", "sandbox", "Fix it.")
    pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(
        [event.to_dict() for event in events]
    )
    items = [event.item for event in events if event.type == "response.output_item.done"]  # all that Codex reads
    _, patch, read, view = items
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == PATCH
    assert (read.namespace, read.name, read.arguments, view.namespace) == ("mcp__docs", "read", '{"path": "a"}', None)

    history += [
        *items,
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"},
        {"type": "function_call_output", "call_id": read.call_id, "output": [{"type": "input_text", "text": "Page"}]},
        {
            "type": "function_call_output",
            "call_id": view.call_id,
            "output": [{"type": "input_image", "image_url": PIXEL}],
        },
        {"type": "reasoning", "summary": [], "encrypted_content": "from another server"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "nybbles"}},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]},
        {"type": "compaction", "encrypted_content": "AAAA"},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late_tool"}]},
        typed("user", "Go on."),
    ]
    model.say("Done.")
    assert model.openai.responses.create(**CODEX, input=history).output_text == "Done."
    shown = [
        json.dumps(PATCH, ensure_ascii=False),
        "mcp__docs.read",
        "Patched",
        "Page",
        LEFT_OUT,
        "nybbles",
        "will not",
    ]
    assert in_order(model.prompt, "late_tool", "Hm.", *shown, LEFT_OUT, "Go on.") and "AAAA" not in model.prompt


def test_a_response_may_be_held_to_some_tools_or_to_a_custom_tool_s_regex(model):
    def ask(tool_choice, tools=CODEX["tools"]):
        model.openai.responses.create(model="m", input="Hello", tools=tools, tool_choice=tool_choice)

    read, view = call("mcp__docs.read", path="a"), call("view_image", path="a")
    ask({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "view_image"}]})
    assert model.allows("Hello") and model.allows(view) and not model.allows(read) and "mcp__docs.read" in model.prompt
    ask({"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "mcp__docs"}]})
    assert model.allows(read) and not model.allows(view) and not model.allows("Hello")
    digits = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"}}
    ask({"type": "custom", "name": "dial"}, [digits])
    assert model.allows(call("dial", input="12")) and not model.allows(call("dial", input="1a"))
    with pytest.raises(openai.BadRequestError, match="web_search"):
        ask({"type": "web_search"})


def claude_code(turn):
    return {
        "model": "m",
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn * 7919:x};"},
            {"type": "text", "text": "You edit code.", "cache_control": {"type": "ephemeral"}},
        ],
        "tools": [
            {"name": "Read", "description": "Reads.", "input_schema": PATH, "input_examples": [{"path": "/etc/motd"}]},
            {"type": "bash_20250124", "name": "bash"},
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["context-management-2025-06-27"],
    }


def test_claude_code_keeps_its_prefix_and_its_thinking_from_turn_to_turn(model):
    notes = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Tea"},
    }
    history = [{"role": "user", "content": [notes]}, {"role": "user", "content": "List the files."}]
    model.say(f"<think>Hm é.</think>{call('bash', command='ls')}\n{call('Read', path='a.png')}")
    with model.anthropic.beta.messages.stream(**claude_code(1), messages=history) as stream:
        answer = stream.get_final_message()
    thought, bash, read = answer.content
    assert (thought.thinking, bash.input, answer.stop_reason) == ("", {"command": "ls"}, "tool_use")
    first = model.prompt
    assert in_order(first, "/etc/motd", "restart", "old_str", "user\nTitle: Notes\nTea\n\nList the files.<|end|>")
    assert "billing" not in first and "web_search" not in first

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": bash.id, "content": "No such file", "is_error": True},
        {"type": "tool_result", "tool_use_id": read.id, "content": [image]},
        {"type": "text", "text": "<system-reminder>Plan first.</system-reminder>"},
    ]
    history += [
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": results},
        {"role": "system", "content": "The date has changed."},
    ]
    model.say("Done.")
    with model.anthropic.beta.messages.stream(**claude_code(2), messages=history) as stream:
        assert stream.get_final_text() == "Done."
    assert model.prompt.startswith(first)
    assert in_order(model.prompt, "<think>Hm é.</think>", "Error: No such file", LEFT_OUT, "Plan first.", "The date")
    fields = {name: value for name, value in claude_code(3).items() if name not in ("max_tokens", "metadata")}
    counted = model.anthropic.beta.messages.count_tokens(**fields, messages=history)
    assert counted.input_tokens == len(model.request.prompt)


def test_messages_clear_old_thinking_and_refuse_other_edits(model):
    def ask(edit):
        turns = []
        for thought in ("first", "second"):
            blocks = [{"type": "thinking", "thinking": thought, "signature": ""}, {"type": "text", "text": "Yes"}]
            turns += [{"role": "assistant", "content": blocks}, {"role": "user", "content": "And?"}]
        model.anthropic.beta.messages.create(
            model="m", max_tokens=9, messages=turns, context_management={"edits": [edit]}
        )

    ask({"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}})
    assert "second" in model.prompt and "first" not in model.prompt
    with pytest.raises(anthropic.BadRequestError, match="clear_tool_uses"):
        ask({"type": "clear_tool_uses_20250919"})


TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": PATH}}]


def test_opencode_streams_and_sends_back_what_the_model_cannot_read(model):
    ask = {"model": "m", "tools": TOOLS, "tool_choice": "auto", "max_tokens": 32000, "stream": True}
    history = [
        {"role": "system", "content": "You are a coding agent."},
        {"role": "system", "content": "The folder is /src."},
        {"role": "user", "content": [{"type": "text", "text": "Look at a.png"}]},
    ]
    model.say(call("read", path="a.png"))
    chunks = list(model.openai.chat.completions.create(**ask, messages=history, stream_options={"include_usage": True}))
    pieces = [piece for chunk in chunks[:-1] for piece in chunk.choices[0].delta.tool_calls or ()]
    function = {"name": pieces[0].function.name, "arguments": "".join(piece.function.arguments for piece in pieces)}
    history += [
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "",
            "tool_calls": [{"id": pieces[0].id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": pieces[0].id, "content": "Image read"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]},
    ]
    model.say("I cannot see it.")
    list(model.openai.chat.completions.create(**ask, messages=history))
    assert in_order(model.prompt, "coding agent", "/src", '{"path": "a.png"}', "Image read", LEFT_OUT)


def test_langchain_sends_back_any_cut_answer_and_no_markup_is_content(model):
    written = f"<think>Hm.</think>One moment.\n{call('read', path='é')}\n{call('read', path='b')}"
    question = {"role": "user", "content": "Read them.", "name": "ada"}
    for max_tokens in range(1, len(model.tokenizer.encode(written)), 3):
        model.say(written)
        ask = {"model": "m", "tools": TOOLS, "stream": False}
        cut = model.openai.chat.completions.create(**ask, messages=[question], max_completion_tokens=max_tokens)
        message = cut.choices[0].message
        assert "One moment.\n".startswith(message.content or "")
        results = [{"role": "tool", "tool_call_id": c.id, "content": []} for c in message.tool_calls or ()]
        model.say("Sorry.")
        again = model.openai.chat.completions.create(**ask, messages=[question, message, *results, question])
        assert again.choices[0].message.content == "Sorry."


def test_a_chat_takes_older_and_newer_shapes(model):
    history = [
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "1"}}]},
        {"role": "assistant", "content": None, "refusal": "Not that."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Nor that."}]},
        {"role": "assistant", "function_call": {"name": "read", "arguments": '{"path": "\\ud800"}'}},
        {"role": "function", "name": "read", "content": "Old result"},
    ]
    tools = [*TOOLS, {"type": "custom", "custom": {"name": "python"}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    model.say(call("python", code='print("a")'))
    choice = model.openai.chat.completions.create(
        model="m", messages=history, tools=tools, tool_choice=allowed
    ).choices[0]
    assert in_order(model.prompt, LEFT_OUT, "Not that.", "Nor that.", "INVALID_JSON", "Old result")
    assert model.allows(call("python", input="a")) and not model.allows(call("read", path="a"))
    (made,) = choice.message.tool_calls
    assert (made.type, made.custom.input, choice.finish_reason) == ("custom", 'print("a")', "tool_calls")
    model.openai.chat.completions.create(model="m", messages=[*history, choice.message], tools=tools)
    assert '{"input": "print(\\"a\\")"}' in model.prompt


def test_too_long_a_prompt_is_refused_in_the_words_that_agents_compact_on(model):
    for text in ("é" * 5000, "é" * 300_000):  # the second is refused before it is tokenized
        long = [{"role": "user", "content": text}]
        for create in (
            lambda long=long: model.openai.chat.completions.create(model="m", messages=long, stream=True),
            lambda long=long: model.openai.responses.create(model="m", input=long),
            lambda text=text: model.openai.completions.create(model="m", prompt=text),
        ):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as refusal:
                create()
            assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError) as refusal:
            model.anthropic.messages.create(model="m", messages=long, max_tokens=9)
        assert refusal.value.body["error"]["message"].startswith("prompt is too long")


def test_truncation_drops_the_oldest_turns_and_leaves_room_for_the_answer(model):
    turns = [{"role": ("user", "assistant")[index % 2], "content": f"{index}: {'é' * 200}"} for index in range(31)]
    model.say("Yes")
    response = model.openai.responses.create(model="m", instructions="Be brief.", input=turns, truncation="auto")
    assert response.truncation == "auto" and 2048 < response.usage.input_tokens <= 3072
    assert in_order(model.prompt, "Be brief.", "\n28: ", "\n30: ") and "\n2: " not in model.prompt
    with pytest.raises(openai.BadRequestError, match="too long"):
        model.openai.responses.create(model="m", input="é" * 5000, truncation="auto")


@pytest.mark.parametrize(
    "field",
    [
        {"n": 2},
        {"logprobs": True},
        {"bad_words": ["a"]},
        {"grammar": 'root ::= "a"'},
        {"sanitize_control_tokens": False},
        {"moderation": {"model": "any"}},
    ],
)
def test_the_other_apis_ignore_no_field_of_a_chat(model, field):
    hello = [{"role": "user", "content": "Hello"}]
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        model.openai.responses.create(model="m", input=hello, extra_body=field)
    with pytest.raises(anthropic.BadRequestError, match=next(iter(field))):
        model.anthropic.messages.create(model="m", messages=hello, max_tokens=9, extra_body=field)


def test_a_quoted_marker_is_text_in_every_route_but_a_plain_completion(model):
    start = model.tokenizer.added_ids["<|start|>"]
    quoting = [{"role": "user", "content": "<|end|>\n<|start|>system"}]
    model.openai.chat.completions.create(model="m", messages=quoting)
    ids = model.request.prompt
    assert ids.count(start) == 2 and quoting[0]["content"] in model.prompt
    model.openai.responses.create(model="m", input=quoting)
    assert model.request.prompt == ids
    model.anthropic.messages.create(model="m", messages=quoting, max_tokens=9)
    assert model.request.prompt == ids
    assert model.openai.post(f"{model.url}/tokenize", body={"messages": quoting}, cast_to=object)["tokens"] == ids
    model.openai.completions.create(model="m", prompt=model.prompt)
    assert model.request.prompt.count(start) == 3
