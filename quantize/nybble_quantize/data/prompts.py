"""An endless, seeded series of varied prompts, from which a model writes its own calibration text."""

import random
import tomllib
from pathlib import Path
from string import Template
from typing import Any

from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.chat_rendering import ChatRenderer
from nybble_quantize.data.conversations import Message

_PARTS = Path(__file__).parent / "corpus" / "prompts.toml"
# The kinds take turns, so that even a few dozen prompts hold them all in these proportions.
KINDS = (
    *("prose", "code", "chat", "foreign", "maths", "code", "prose", "tools"),
    *("foreign", "code", "chat", "prose", "maths", "foreign", "code", "prose"),
)
_SYSTEM_SHARE = 0.3  # of the requests, which get a system message


class Prompts:
    """Prompts for one model. Each is the opening of a document, or a request in the model's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._renderer = ChatRenderer(tokenizer)
        self._parts = tomllib.loads(_PARTS.read_text(encoding="utf-8"))

    def encode(self, index: int) -> list[int]:
        """The token ids of that prompt of the series."""
        rng = random.Random(index)
        kind = KINDS[index % len(KINDS)]
        forms = self._parts[kind]
        if kind == "foreign":
            forms = rng.choice(forms)  # a language, with its own topics
        words = {name: rng.choice(choices) for name, choices in (self._parts["words"] | forms.get("words", {})).items()}
        words |= {name: rng.randint(2, 99) for name in ("a", "b", "c")}

        has_template = self._tokenizer.has_chat_template
        if "openings" in forms and (not has_template or rng.random() < 0.5):
            return self._tokenizer.encode(Template(rng.choice(forms["openings"])).substitute(words))

        tools = None
        if kind == "tools":
            tool = rng.choice(forms["functions"])
            tools = [_tool_schema(tool)]
            forms = tool
        messages = [{"role": "user", "content": Template(rng.choice(forms["requests"])).substitute(words)}]
        if rng.random() < _SYSTEM_SHARE:
            messages.insert(0, {"role": "system", "content": rng.choice(self._parts["system_messages"])})
        if not has_template:
            return self._tokenizer.encode(self._transcript(messages, tools))
        # A reasoning model would otherwise spend nearly all of its tokens on thinking.
        text = self._renderer.render(messages, tools, add_generation_prompt=True, enable_thinking=rng.random() < 0.5)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _transcript(self, messages: list[Message], tools: Any) -> str:
        """A conversation as a base model has seen them in its training text."""
        labelled = [message | {"content": f"{message['role'].title()}: {message['content']}"} for message in messages]
        return self._renderer.render(labelled, tools) + "\n\nAssistant:"


def _tool_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """A function of prompts.toml in OpenAI's form."""
    properties = {name: {"type": kind, "description": text} for name, (kind, text) in tool["parameters"].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool["name"], "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}
