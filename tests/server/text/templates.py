"""Chat templates in the syntaxes that are not one JSON object between tags.

Each behaves as its family's published ones do: where it puts things, what it drops and what it refuses.
"""

_LAST_REQUEST = (
    "{% set last = namespace(request=-1) %}"
    "{% for m in messages if m.role == 'user' %}{% set last.request = m %}{% endfor %}"
    "{% set seen = namespace(request=false, call=none) %}"
)
_NOTE_REQUEST = "{% if m is sameas last.request %}{% set seen.request = true %}{% endif %}"
LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_VALUE = "{{ value if value is string else value | tojson }}"

# Results stay inside the model's turn, and the turn's text comes after them. Reasoning is off unless it is asked for.
_GEMMA4 = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v | dictsort %}{{ k }}:{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for item in v %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}" + _LAST_REQUEST + "<|turn>system\n"
    "{{ '<|think|>' if enable_thinking }}{% for t in tools or [] %}{{ show(t.function) }}{% endfor %}<turn|>\n"
    "{% for m in messages %}" + _NOTE_REQUEST + "{% if m.role != 'tool' %}"
    "{% if not (m.role == 'assistant' and seen.call) %}<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    "{% if m.tool_calls and m.reasoning and seen.request %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}"
    "<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>response:{{ c.function.name }}{{ show({'value': r.content}) }}<tool_response|>"
    "{% endfor %}{% endfor %}"
    "{% set seen.call = m.tool_calls %}{% if m.content or not m.tool_calls %}{{ m.content }}<turn|>\n{% endif %}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt and seen.call %}{{ '<|channel>thought\\n' if enable_thinking }}"
    "{% elif add_generation_prompt %}<|turn>model\n{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
    "{% endif %}"
)

# Only a turn's first call is shown, and a result is taken for that of the latest call.
_HARMONY = (
    _LAST_REQUEST + "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}" + _NOTE_REQUEST + "{% if m.role == 'assistant' %}"
    "{{ raise_exception('A header in the text') if '<|channel|>final<|message|>' in m.content }}"
    "{% if m.tool_calls %}{{ raise_exception('Text and reasoning before a call') if m.content and m.thinking }}"
    "{% if m.thinking and seen.request %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% set seen.call = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ seen.call.name }}<|channel|>commentary json<|message|>"
    "{{ seen.call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% elif m.role == 'tool' %}{{ raise_exception('A result without a call') if not seen.call }}"
    "<|start|>functions.{{ seen.call.name }} to=assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)


def _glm(gap, opening):
    return (
        (
            "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
            "{% if m.role == 'tool' %}<|observation|>{% else %}<|{{ m.role }}|>{% endif %}"
            "{% if m.reasoning_content %}@<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
            "{% for c in m.tool_calls or [] %}@<tool_call>{{ c.function.name }}"
            "{% for key, value in c.function.arguments.items() %}"
            "{{ '' }}@<arg_key>{{ key }}</arg_key>@<arg_value>" + _VALUE + "</arg_value>{% endfor %}"
            "{{ '' }}@</tool_call>{% endfor %}{% endfor %}"
            "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
        )
        .replace("%}@", "%}{{ '' }}@")
        .replace("@", gap)
    )  # Jinja drops a line break right after a block


_QWEN_XML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n' if not loop.first }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n"
    "{{ '\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
)

# It lists the tools, and leaves it to its caller to write calls into the text.
_LFM2 = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant\\n' if add_generation_prompt }}"
)


def _deepseek(call, gap, opening):
    """As servers amend them: the published ones list no tools."""
    return (
        LISTS_TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}<｜tool▁output▁begin｜>"
        "{% else %}<｜{{ m.role | title }}｜>{% endif %}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ '<｜tool▁calls▁begin｜>' if loop.first else '" + gap + "' }}"
        "<｜tool▁call▁begin｜>" + call + "<｜tool▁call▁end｜>{{ '<｜tool▁calls▁end｜>' if loop.last }}{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}<｜Assistant｜>" + opening + "{% endif %}"
    )


# A call is shown by its id alone.
_KIMI = (
    LISTS_TOOLS + "{% for m in messages %}<|start|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
    "{{ '<|tool_calls_section_end|>' if loop.last }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|im_middle|>"
    "<think>{{ '</think>' if thinking is false }}{% endif %}"
)

TEMPLATES = {
    "gemma4": _GEMMA4,
    "openai": _HARMONY,
    "glm45": _glm("\n", "{{ '\\n<think></think>' if enable_thinking is false }}"),
    "glm47": _glm("", "{{ '</think>' if enable_thinking is false else '<think>' }}"),
    "qwen3_coder": _QWEN_XML,
    "lfm2": _LFM2,
    "deepseek_v3": _deepseek(
        "{{ c.type }}<｜tool▁sep｜>{{ c.function.name }}\n```json\n{{ c.function.arguments | tojson }}\n```",
        "\\n",
        "<think>\n{{ '</think>' if enable_thinking is false }}",
    ),
    "deepseek_v31": _deepseek(
        "{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments | tojson }}",
        "",
        "{{ '<think>' if thinking else '</think>' }}",
    ),
    "kimi_k2": _KIMI,
}

_GLM_TOKENS = [
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]
_DEEPSEEK_TOKENS = [
    *("<｜User｜>", "<｜Assistant｜>", "<｜tool▁output▁begin｜>", "<｜tool▁sep｜>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
]
# What each family's tokenizer has as tokens, besides the usual tags of calls and reasoning.
TOKENS = {
    "gemma4": [
        *("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "openai": ["<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"],
    "glm45": _GLM_TOKENS,
    "glm47": _GLM_TOKENS,
    "qwen3_coder": [],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "deepseek_v3": _DEEPSEEK_TOKENS,
    "deepseek_v31": _DEEPSEEK_TOKENS,
    "kimi_k2": [
        *("<|im_middle|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ],
}
