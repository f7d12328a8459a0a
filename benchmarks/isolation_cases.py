"""The requests of isolation.py: every field of every route, at a share of its limit."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nybble_server.api.http.request_handler import MAX_BODY_BYTES
from nybble_server.api.http.request_size import MAX_SEQUENCE_ITEMS
from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS
from nybble_server.api.protocols.tokenizer import MAX_DETOKENIZE_IDS, MAX_TOKENIZE_CHARS
from nybble_server.text.detokenizer import MAX_STOP_LENGTH, MAX_STOPS
from nybble_server.text.grammars import MAX_GRAMMAR_CHARS
from nybble_server.text.json_input import MAX_CONTAINERS
from nybble_server.text.request_builder import MAX_CHOICES

Json = dict[str, Any]

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

HELLO = [{"role": "user", "content": "Hello"}]
_SMALLEST_BODIES: dict[str, Json] = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 4},
    CHAT: {"messages": HELLO, "max_tokens": 4},
    RESPONSES: {"input": "Hello", "max_output_tokens": 4},
    MESSAGES: {"messages": HELLO, "max_tokens": 4},
    COUNT_TOKENS: {"messages": HELLO},
    "/v1/embeddings": {"input": "a"},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
_ROOM_BYTES = MAX_BODY_BYTES - 4096  # for one field
_PROSE = "The old road runs past a mill and over water to where nobody lives now. "


@dataclass(frozen=True, slots=True, kw_only=True)
class Size:
    """The served model's limits, and the share of each limit that a case takes."""

    share: float
    context: int
    vocab_size: int
    letter_id: int  # of the token "a"

    @property
    def long_prompt(self) -> int:
        """The longest prompt that the most samples may share, if the context holds it."""
        return min(MAX_SEQUENCE_ITEMS // MAX_CHOICES - 200, self.context - 200)

    def of(self, limit: int) -> int:
        """That share of a limit."""
        return max(1, int(limit * self.share))


# A case gives the bytes to send on each of its connections.
Case = Callable[[Size], list[bytes]]


def post(path: str, **fields: Any) -> bytes:
    """A route's smallest request, with these fields."""
    body = json.dumps(_SMALLEST_BODIES[path] | fields, separators=(",", ":"), ensure_ascii=False).encode()
    return _head(path, len(body)) + body


def _head(path: str, num_bytes: int) -> bytes:
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {num_bytes}\r\n\r\n".encode()
    )


def _prose(num_chars: int) -> str:
    return (_PROSE * (num_chars // len(_PROSE) + 1))[:num_chars]


def _many_keys(size: Size) -> Json:
    return dict.fromkeys(map(str, range(size.of(_ROOM_BYTES // 12))), 0)


def _generate(size: Size, **fields: Any) -> list[bytes]:
    """As many samples as the limit on a request's items allows with these fields, of 200 tokens each."""
    num_items = sum(len(value) for value in fields.values() if isinstance(value, list | dict | str)) + 64
    n = size.of(min(MAX_CHOICES, MAX_SEQUENCE_ITEMS // num_items))
    return [post(COMPLETIONS, **{"n": n, "max_tokens": 200, "ignore_eos": True} | fields)]


def _ids(count: int, first: int = 0) -> list[int]:
    return [260 + (first + index * index) % 100 for index in range(count)]


def _stop_strings(size: Size, ending: str) -> list[bytes]:
    stops = [("a" * (size.of(MAX_STOP_LENGTH) - 12) + str(index) + ending) for index in range(MAX_STOPS)]
    fields = {"n": 16, "max_tokens": 4000, "logit_bias": {size.letter_id: 100}, "stream": True}
    return [post(COMPLETIONS, stop=stops, **fields)]


def _chained_gbnf(size: Size) -> list[bytes]:
    length = size.of(8000)
    chain = "".join(f'r{index} ::= "a" r{index + 1} | "bbbb"\n' for index in range(length))
    grammars = [f'root ::= r0\n{chain}r{length} ::= "{last}"' for last in range(4)]
    return [post(CHAT, guided_grammar=grammar) for grammar in grammars]


def _slow_masks(size: Size) -> list[bytes]:
    ambiguous = "start: x+\nx: " + " | ".join(f'"a"{{1,{index}}} x?' for index in range(1, 12))
    return _generate(size, guided_grammar=ambiguous)


def _schema(num_chars: int) -> Json:
    properties = {f"p{index}": {"type": "string", "maxLength": 9} for index in range(num_chars // 50)}
    return {"type": "object", "properties": properties}


def _tools(size: Size, num_chars: int) -> list[Json]:
    schema = _schema(num_chars // MAX_TOOLS)
    return [{"name": f"f{index}", "parameters": schema, "strict": True} for index in range(size.of(MAX_TOOLS))]


def _tool_results(size: Size, num_chars: int) -> list[Json]:
    result = {"role": "tool", "tool_call_id": "a", "content": _prose(num_chars)}
    return HELLO + [result] * size.of(MAX_MESSAGES - 1)


def _blocks(size: Size, role: str, block: Json) -> list[Json]:
    count = min(MAX_CONTAINERS // 3, _ROOM_BYTES // len(json.dumps(block)))
    return [{"role": role, "content": [block] * size.of(count)}, *HELLO]


def _calls(size: Size) -> list[Json]:
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call] * size.of(MAX_CONTAINERS // 4)}, *HELLO]


def _unfinished(path: str, num_bytes: int) -> bytes:
    return _head(path, MAX_BODY_BYTES) + b" " * num_bytes


CASES: dict[str, Case] = {
    "n": _generate,
    "n, streamed": lambda size: _generate(size, stream=True),
    "n, with priority": lambda size: _generate(size, priority=-1),
    "n, 40 requests": lambda size: _generate(size) * 40,
    "n, long prompt": lambda size: _generate(size, prompt=_ids(size.long_prompt)),
    "echo": lambda size: _generate(size, prompt=_ids(size.long_prompt), echo=True, max_tokens=1),
    "echo, streamed": lambda size: _generate(size, prompt=_ids(size.long_prompt), echo=True, max_tokens=1, stream=True),
    "echo, logprobs": lambda size: _generate(size, prompt=_ids(size.long_prompt), echo=True, logprobs=20, stream=True),
    "prompt_logprobs": lambda size: _generate(size, prompt=_ids(90), prompt_logprobs=20, max_tokens=1),
    "prompt_logprobs, long prompts": lambda size: [
        post(COMPLETIONS, prompt=[_ids(size.long_prompt)] * size.of(12), prompt_logprobs=20, max_tokens=1)
    ],
    "logprobs": lambda size: _generate(size, logprobs=20, max_tokens=96),
    "top_logprobs": lambda size: [post(CHAT, n=size.of(MAX_CHOICES), max_tokens=None, logprobs=True, top_logprobs=20)],
    "return_token_ids": lambda size: [
        post(
            CHAT,
            n=size.of(MAX_CHOICES),
            messages=[{"role": "user", "content": "é" * (size.long_prompt // 2 - 99)}],
            **_IDS_STREAM,
        )
    ],
    "max_tokens, min_tokens": lambda size: _generate(size, max_tokens=size.context - 1, min_tokens=size.context - 1),
    "sampling": lambda size: _generate(size, temperature=2, top_p=0.999, top_k=2**31 - 1, min_p=1e-9, seed=2**64 - 1),
    "penalties": lambda size: _generate(
        size, prompt=list(range(min(size.long_prompt, size.vocab_size))), repetition_penalty=2, frequency_penalty=2
    ),
    "logit_bias": lambda size: _generate(size, logit_bias=dict.fromkeys(range(size.vocab_size), 1)),
    "stop_token_ids": lambda size: _generate(size, stop_token_ids=list(range(9, size.vocab_size)), min_tokens=200),
    "stop, alike to the end": lambda size: _stop_strings(size, ""),
    "stop, ending alike": lambda size: _stop_strings(size, "aaaaaaaa"),
    "cache_salt": lambda size: _generate(size, cache_salt="s" * 1024),
    "prompt, the context": lambda size: [post(COMPLETIONS, prompt=_ids(size.of(size.context - 4), first=1))],
    "prompt, many ids": lambda size: [
        post(COMPLETIONS, prompt=[_ids(4000, first) for first in range(size.of(MAX_CHOICES))])
    ],
    "prompt, many texts": lambda size: [post(COMPLETIONS, prompt=[_prose(size.long_prompt)] * size.of(MAX_CHOICES))],
    "prompt, too long": lambda size: [post(COMPLETIONS, prompt=_prose(size.of(64 * size.context)))],
    "truncate_prompt_tokens": lambda size: [
        post(COMPLETIONS, prompt=_prose(size.of(64 * size.context)), truncate_prompt_tokens=9)
    ],
    "prompt, 40 at the threads' limit": lambda size: [post(COMPLETIONS, prompt="é" * size.of(130_000))] * 40,
    "grammar, GBNF chains": _chained_gbnf,
    "grammar, empty lines": lambda size: [post(CHAT, guided_grammar="\n" * size.of(MAX_GRAMMAR_CHARS))],
    "grammar, slow masks": _slow_masks,
    "regex": lambda size: [post(CHAT, guided_regex="(a|b)*" * size.of(MAX_GRAMMAR_CHARS // 7))],
    "choice": lambda size: [post(CHAT, guided_choice=list(map(str, range(size.of(MAX_GRAMMAR_CHARS // 11)))))],
    "json schema": lambda size: [post(CHAT, guided_json=_schema(size.of(MAX_GRAMMAR_CHARS)), n=16)],
    "tools": lambda size: [
        post(
            CHAT, tools=[{"function": tool} for tool in _tools(size, MAX_GRAMMAR_CHARS // 4)], truncate_prompt_tokens=99
        )
    ],
    "tools, responses": lambda size: [
        post(RESPONSES, tools=[{"type": "function", **tool} for tool in _tools(size, _ROOM_BYTES)], **_UNUSED_TOOLS)
    ],
    "messages, tool results": lambda size: [post(CHAT, messages=_tool_results(size, 1600))],
    "messages, short results": lambda size: [post("/tokenize", messages=_tool_results(size, 100))],
    "messages, parts": lambda size: [post(CHAT, messages=_blocks(size, "user", {"type": "text", "text": "a"}))],
    "messages, calls": lambda size: [post(CHAT, messages=_calls(size))],
    "messages, control tokens": lambda size: [
        post(COUNT_TOKENS, messages=[{"role": "user", "content": "<|end|>" * size.of(MAX_TOKENIZE_CHARS // 8)}])
    ],
    "messages, thinking": lambda size: [
        post(MESSAGES, messages=_blocks(size, "assistant", {"type": "thinking", "thinking": _prose(90)}))
    ],
    "messages, tool use": lambda size: [
        post(MESSAGES, messages=_blocks(size, "assistant", {"type": "tool_use", "id": "a", "name": "f", "input": {}}))
    ],
    "input": lambda size: [post(RESPONSES, input=HELLO * size.of(MAX_MESSAGES), truncation="auto")],
    "documents": lambda size: [post(CHAT, documents=[{"text": "a"}] * size.of(MAX_CONTAINERS - 9))],
    "chat_template_kwargs": lambda size: [post(CHAT, chat_template_kwargs=_many_keys(size))],
    "metadata": lambda size: [post(RESPONSES, metadata=_many_keys(size), stream=True)],
    "unknown fields": lambda size: [post(COMPLETIONS, **_many_keys(size))],
    "tokenize, prose": lambda size: [post("/tokenize", prompt=_prose(size.of(MAX_TOKENIZE_CHARS)))],
    "tokenize, one word": lambda size: [
        post("/tokenize", prompt="漢" * size.of(MAX_TOKENIZE_CHARS), return_token_strs=True)
    ],
    "detokenize": lambda size: [post("/detokenize", tokens=_ids(size.of(MAX_DETOKENIZE_IDS)))],
    "unfinished headers": lambda size: [b"GET /livez HTTP/1.1\r\nX: " + b"a" * 100_000] * size.of(2400),
    "unfinished bodies": lambda size: [_unfinished(COMPLETIONS, MAX_BODY_BYTES - 1)] * size.of(100),
    "tiny chunks": lambda size: [
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        + b"1\r\n \r\n" * size.of(MAX_BODY_BYTES)
    ],
    "pipelining": lambda size: [b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * size.of(100_000)] * 10,
}
_IDS_STREAM = {"return_token_ids": True, "stream": True}
_UNUSED_TOOLS = {"tool_choice": "none", "stream": True}


def cases_from_schema(openapi: Json) -> Iterator[tuple[str, list[Case]]]:
    """For each route in the server's OpenAPI document, cases that need no knowledge of it.

    A GET is asked for many times at once. Each field of a POST in turn fills the whole body, with a text if it takes
    one and otherwise with a list.
    """
    for path, operations in openapi["paths"].items():
        if "get" in operations:
            request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
            yield f"GET {path}", [lambda size, request=request: [request] * size.of(100)]
        if "post" in operations:
            schema = operations["post"]["requestBody"]["content"]["application/json"]["schema"]
            fields: Json = {}
            for form in schema.get("anyOf", [schema]):
                fields |= openapi["components"]["schemas"][form["$ref"].rpartition("/")[2]]["properties"]
            yield f"each field of {path}", [_filling(path, name, field) for name, field in fields.items()]


def _filling(path: str, name: str, field: Json) -> Case:
    takes_text = any(form.get("type") == "string" for form in field.get("anyOf", [field]))

    def case(size: Size) -> list[bytes]:
        num_bytes = size.of(_ROOM_BYTES)
        value = f'"{_prose(num_bytes)}"' if takes_text else f"[{'300,' * (num_bytes // 4)}300]"
        body = json.dumps(_SMALLEST_BODIES[path] | {name: "@"}).replace('"@"', value).encode()
        return [_head(path, len(body)) + body]

    return case
