"""The syntaxes of Gemma 4, gpt-oss, GLM, Qwen3.5, LFM2, DeepSeek and Kimi, through the chat APIs' own clients."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass

import openai
import pytest

from nybble import NybbleError
from nybble_server.text.conventions import choose_conventions
from tests.server.api.protocols.test_tools import answer, calls_of
from tests.server.api.scripted import scripted
from tests.server.text.templates import LISTS_TOOLS, TEMPLATES, TOKENS

PLACE = {"type": "object", "properties": {"code": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTIONS = [{"name": "weather", "parameters": PLACE | {"required": ["code"]}}, {"name": "time", "parameters": {}}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
BOTH = [("weather", {"code": "3011", "days": 2}), ("time", {})]
HELLO = [{"role": "user", "content": "Hello"}]
ON = {"reasoning_effort": "high"}
NEXT = "<|start|>assistant"


@dataclass
class Family:
    thought: str  # "Hm." as the model writes it, after the prompt
    one: str
    two: str
    end_tokens: tuple[str, ...] = ()
    before_text: str = ""
    earlier: str = ""  # how the template shows the first call, if not as the model wrote it


GLM = "<tool_call>weather@<arg_key>code</arg_key>@<arg_value>3011</arg_value>@"
GLM += "<arg_key>days</arg_key>@<arg_value>2</arg_value>@</tool_call>"
QWEN = "<tool_call>\n<function=weather>\n<parameter=code>\n3011\n</parameter>\n"
QWEN += "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
ARGUMENTS = json.dumps(BOTH[0][1])


def deepseek(first, second, gap=""):
    calls = [f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in (first, second)]
    one, two = (f"<｜tool▁calls▁begin｜>{each}<｜tool▁calls▁end｜>" for each in (calls[0], gap.join(calls)))
    return Family("Hm.</think>", one, two, earlier=gap.join(calls))


KIMI = f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}"
KIMI_END = "<|tool_call_end|><|tool_calls_section_end|>"
FAMILIES = {
    "gemma4": Family(
        "<|channel>thought\nHm.<channel|>",
        one := '<|tool_call>call:weather{code:<|"|>3011<|"|>,days:2}<tool_call|>',
        one + "<|tool_call>call:time{}<tool_call|>",
        ("<turn|>", "<|tool_response>"),
    ),
    "openai": Family(
        f"<|channel|>analysis<|message|>Hm.<|end|>{NEXT}",
        one := f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        f"{one}<|call|>{NEXT}<|channel|>commentary to=functions.time<|message|>{{}}",
        ("<|call|>", "<|return|>"),
        before_text="<|channel|>final<|message|>",
        earlier=f"to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
    ),
    "glm45": Family(
        "\n<think>Hm.</think>",
        one := "\n" + GLM.replace("@", "\n"),
        one + "\n<tool_call>time\n</tool_call>",
        ("<|user|>", "<|observation|>"),
    ),
    "glm47": Family(
        "Hm.</think>", one := GLM.replace("@", ""), one + "<tool_call>time</tool_call>", ("<|user|>", "<|observation|>")
    ),
    "qwen3_coder": Family("Hm.</think>", QWEN, QWEN + "\n<tool_call>\n<function=time>\n</function>\n</tool_call>"),
    "lfm2": Family(
        "<think>Hm.</think>",
        '<|tool_call_start|>[weather(code="3011", days=2)]<|tool_call_end|>',
        '<|tool_call_start|>[weather(code="3011", days=2), time()]<|tool_call_end|>',
        earlier='<|tool_call_start|>[weather(code="3011", days=2), time()]',
    ),
    "deepseek_v3": deepseek(
        f"function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```",
        "function<｜tool▁sep｜>time\n```json\n{}\n```",
        "\n",
    ),
    "deepseek_v31": deepseek(f"weather<｜tool▁sep｜>{ARGUMENTS}", "time<｜tool▁sep｜>{}"),
    "kimi_k2": Family(
        "Hm.</think>",
        KIMI + KIMI_END,
        two := f"{KIMI}<|tool_call_end|><|tool_call_begin|>functions.time:1<|tool_call_argument_begin|>{{}}{KIMI_END}",
        earlier=two,
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's server, by the name of its parser."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: stack.enter_context(scripted(tmp_path_factory.mktemp(name), name, "special"))
        )


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


def assert_step_is_in_prompt(model, family):
    prompt = model.prompt
    places = [prompt.index(text) for text in ("Hm.", family.earlier or family.one, "sunny", "noon")]
    assert places == sorted(places)


def test_a_chat_reasons_calls_and_answers(models, name):
    model, family = models(name), FAMILIES[name]
    model.say(family.thought + family.two)
    choice = answer(model, tools=TOOLS, **ON)
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Hm.", None, BOTH)
    assert choice.finish_reason == "tool_calls" and model.request.params.grammar is None
    stop_tokens = set(map(model.tokenizer.spelling, model.request.params.stop_token_ids))
    assert stop_tokens == {*family.end_tokens, model.tokenizer.named_tokens["eos_token"]}

    ids = [call.id for call in choice.message.tool_calls]
    results = [
        {"role": "tool", "tool_call_id": id_, "content": text} for id_, text in zip(ids, ("sunny", "noon"), strict=True)
    ]
    thought = family.thought.removeprefix("<|channel>thought\n")  # after results, Gemma's prompt opens it
    model.say(f"{thought}{family.before_text}It is warm.")
    message = answer(model, tools=TOOLS, messages=[*HELLO, choice.message, *results], **ON).message
    assert (message.reasoning, message.content, message.tool_calls) == ("Hm.", "It is warm.", None)
    assert_step_is_in_prompt(model, family)


def test_responses_and_messages_stream_a_step_and_take_it_back(models, name):
    model, family = models(name), FAMILIES[name]
    model.say(family.thought + family.two)

    tools = [{"type": "function", **function} for function in FUNCTIONS]
    fields = {"model": "m", "tools": tools, "reasoning": {"effort": "high"}}
    with model.openai.responses.stream(input=HELLO, **fields) as stream:
        thought, *calls = output = stream.get_final_response().output
    assert thought.content[0].text == "Hm." and [(call.name, json.loads(call.arguments)) for call in calls] == BOTH
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("sunny", "noon"), strict=True)
    ]
    model.openai.responses.create(input=[*HELLO, *output, *results], **fields)
    assert_step_is_in_prompt(model, family)

    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    fields = {"model": "m", "tools": tools, "thinking": {"type": "adaptive"}, "max_tokens": 500}
    with model.anthropic.messages.stream(messages=HELLO, **fields) as stream:
        message = stream.get_final_message()
    thought, *calls = message.content
    assert (thought.thinking, [(call.name, call.input) for call in calls]) == ("Hm.", BOTH)
    assert message.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ("sunny", "noon"), strict=True)
    ]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    model.anthropic.messages.create(messages=[*HELLO, *turns], **fields)
    assert_step_is_in_prompt(model, family)


def ask(model, **fields):
    """For the request alone."""
    model.say("")
    model.openai.chat.completions.create(**{"model": "m", "messages": HELLO} | fields)


def test_calls_and_formats_are_enforced_after_the_reasoning(models, name):
    model, family = models(name), FAMILIES[name]
    one, two = family.thought + family.one, family.thought + family.two
    text = family.thought + family.before_text
    wrong = [one.replace("code", "town"), one.replace("weather", "other"), one.replace("2", "x")]
    takes_several = name != "openai"

    ask(model, tools=TOOLS, tool_choice="required", **ON)
    assert model.allows(one) and model.allows(two) == takes_several
    assert not any(map(model.allows, [*wrong, family.thought, f"{text}Yes"]))
    ask(model, tools=TOOLS, tool_choice=TOOLS[0], **ON)
    assert model.allows(one) and not model.allows(two)

    strict = [{"type": "function", "function": FUNCTIONS[0] | {"strict": True}}, TOOLS[1]]
    ask(model, tools=strict, **ON)
    assert model.allows(one) and model.allows(f"{text}Yes") and not any(map(model.allows, wrong))
    assert model.allows(two) == takes_several

    for tools in ([], TOOLS):
        model.say(text + '{"a": 1}')
        message = answer(model, tools=tools, response_format={"type": "json_object"}, **ON).message
        assert (message.reasoning, message.content) == ("Hm.", '{"a": 1}')
        assert model.allows(text + '{"a": 1}') and not model.allows(f"{text}Yes") and model.allows(one) == bool(tools)


def test_reasoning_can_be_switched_off_or_limited(models, name):
    model, family = models(name), FAMILIES[name]
    text = f"{family.before_text}Yes"
    model.say(text)
    message = answer(model, tools=TOOLS, reasoning_effort="none").message
    assert message.content == "Yes" and not hasattr(message, "reasoning")
    if name in ("openai", "lfm2"):  # their templates have no switch
        assert model.allows(text) and model.allows(family.one) and not model.allows(family.thought + text)
    else:
        assert model.prompt.rstrip().endswith(("</think>", "<channel|>")) and model.request.params.grammar is None

    ask(model, tools=TOOLS, tool_choice="required", extra_body={"thinking_token_budget": 9}, **ON)
    assert model.allows(family.thought + family.one)
    assert not model.allows(family.thought.replace("Hm.", "Hm. " * 9) + family.one)


def test_quoted_control_tokens_stay_text(models, name):
    model = models(name)

    def control_tokens(text):
        call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": json.dumps({"a": text})}}
        step = [
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
        ask(model, tools=TOOLS, messages=[*turns, turns[0], *step], **ON)
        return [id_ for id_ in model.request.prompt if id_ in model.tokenizer.special_ids]

    quotation = "".join(token for token in TOKENS[name] if '"' not in token)
    quotation += "<|channel|>final<|message|><think></think><tool_call><|start|><|end|>"
    assert control_tokens("a") == control_tokens('<|"|>') == control_tokens(quotation)
    assert model.prompt.count(quotation) == 7


def test_text_before_a_call_does_not_end_gemma_s_turn(models):
    model = models("gemma4")
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "noon"}
    ask(model, tools=TOOLS, messages=[*HELLO, {"role": "assistant", "content": "Wait.", "tool_calls": [call]}, result])
    assert "Wait.<channel|><|tool_call>" in model.prompt and model.prompt.endswith("<tool_response|>")
    ask(model, tools=TOOLS, messages=[*HELLO, result])
    assert "noon" in model.prompt

    model.say("<|channel>thought\n<channel|>Yes")  # it may write this though reasoning is off
    assert answer(model).message.content == "Yes"


def test_gpt_oss_gets_each_result_after_its_call(models):
    model = models("openai")
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "gf"]
    ask(model, tools=TOOLS, messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    steps = [
        f"{NEXT} to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>of {name}<|end|>"
        for name in "fg"
    ]
    assert model.prompt.endswith("".join(steps) + NEXT)


def test_gpt_oss_s_efforts_and_channels(models):
    model, family = models("openai"), FAMILIES["openai"]
    for given, taken in {None: "medium", "none": "low", "minimal": "low", "high": "high", "xhigh": "high"}.items():
        ask(model, reasoning_effort=given)
        assert f"Effort: {taken}<" in model.prompt and (model.request.params.grammar is not None) == (given == "none")
    with pytest.raises(openai.BadRequestError, match="low, medium, high"):
        ask(model, reasoning_effort="huge")
    ask(model, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert model.allows(f"{family.before_text}Yes") and not model.allows(f"{family.thought}{family.before_text}Yes")

    preamble = f"<|channel|>commentary<|message|>Wait.<|end|>{NEXT}"
    model.say(f"{family.thought}{preamble}{family.thought} {family.earlier}")
    choice = answer(model, tools=TOOLS)
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Hm.\n\nHm.", "Wait.", BOTH[:1])
    ask(model, tools=TOOLS, reasoning_effort="none")
    assert model.allows(preamble + family.one) and model.allows(f" {family.earlier}".removesuffix("<|call|>"))


def test_gpt_oss_goes_on_with_a_begun_answer(models):
    model = models("openai")
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}
    begun["extra_body"] = {"continue_final_message": True, "add_generation_prompt": False}
    model.say(" warm.")
    assert answer(model, **begun).message.content == " warm." and model.prompt.endswith("<|message|>It is")
    call = f"<|end|>{NEXT}{FAMILIES['openai'].one}"
    model.say(call)
    assert calls_of(answer(model, tools=TOOLS, tool_choice="required", **begun)) == BOTH[:1] and model.allows(call)


def test_kimi_is_shown_its_own_ids(models):
    def step(*ids):
        calls = [{"id": id_, "type": "function", "function": {"name": "time", "arguments": "{}"}} for id_ in ids]
        results = [{"role": "tool", "tool_call_id": id_, "content": f"of {id_}"} for id_ in reversed(ids)]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    model = models("kimi_k2")
    ask(model, tools=TOOLS, messages=[*HELLO, *step("a", "b"), *step("a")])
    assert re.findall(r"begin\|>functions.time:(\d)", model.prompt) == ["0", "1", "2"]
    assert re.findall(r"Return of functions.time:(\d)\nof (.)", model.prompt) == [("1", "b"), ("0", "a"), ("2", "a")]


def test_deepseek_with_a_template_that_lists_no_tools_and_markers_that_are_text(tmp_path):
    """As in the models that were distilled from R1."""
    family = FAMILIES["deepseek_v3"]
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATES["deepseek_v3"].removeprefix(LISTS_TOOLS))
    with scripted(tmp_path / "model", "deepseek_v3", "text", chat_template=template) as model:
        model.say(family.thought + family.two)
        choice = answer(model, tools=TOOLS, tool_choice="required", parallel_tool_calls=True)
        assert (choice.message.content, calls_of(choice)) == (None, BOTH)
        assert "weather(code: string" in model.prompt and "function<｜tool▁sep｜>its name" in model.prompt
        assert model.allows(family.thought + family.two)
        assert not model.allows(family.thought + family.one.replace("weather", "other"))


def test_vllm_s_parser_names(models):
    def chosen(template, tool_call_parser, reasoning_parser):
        conventions = choose_conventions(models(template).tokenizer, tool_call_parser, reasoning_parser)
        return conventions.written_dialect.name, conventions.reasoning_tags and conventions.reasoning_tags.closer

    assert [chosen(name, "auto", "auto")[0] for name in FAMILIES] == list(FAMILIES)
    assert chosen("lfm2", "gemma4", "gemma4") == ("gemma4", "<channel|>")
    assert chosen("lfm2", "openai", "openai_gptoss") == chosen("openai", "none", "auto") == ("openai", "<|end|>")
    assert chosen("lfm2", "glm45", "glm45") == ("glm45", "</think>")
    assert chosen("glm47", "glm45", "glm47") == ("glm47", "</think>")
    for name in ("deepseek_v3", "kimi_k2"):
        assert chosen("deepseek_v31", name, name) == (name, "</think>")
    assert chosen("lfm2", "qwen3_xml", "none") == ("qwen3_coder", None)
    for parsers in (("hermes", "auto"), ("auto", "qwen3")):
        with pytest.raises(NybbleError, match="cannot be read together"):
            chosen("openai", *parsers)
