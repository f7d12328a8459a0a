"""Builds prompts without a server."""

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.conventions import choose_conventions
from nybble_server.text.conversation import Conversation
from nybble_server.text.prompt_builder import PromptBuilder


class Prompts:
    """The prompts of the tokenizer in a folder, with its own template or with another."""

    def __init__(self, folder, template=None):
        path = None
        if template is not None:
            path = folder / "other.jinja"
            path.write_text(template)
        self.tokenizer = Tokenizer(folder, path)
        self._builder = PromptBuilder(self.tokenizer, choose_conventions(self.tokenizer, "auto", "auto"), 4096)

    def ids(self, messages, tools=(), add_special_tokens=False, **variables):
        conversation = Conversation.from_openai(messages, tools=tools, template_variables=variables)
        return self._builder.build(conversation, lambda _: None, add_special_tokens=add_special_tokens).ids

    def text(self, messages, tools=(), **variables):
        return self.tokenizer.decode(self.ids(messages, tools, **variables))


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(name="f", arguments=None, id_="1", content=""):
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return turn("assistant", content, tool_calls=[call])


def tool(name="f", description="", parameters=None):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
