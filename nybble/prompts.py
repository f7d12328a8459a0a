"""Reads what `LLM`'s calls take as prompts and as conversations: one, or a batch."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nybble.options import check_type
from nybble_model.errors import NybbleError

T = TypeVar("T")

Prompt = str | list[int]

# What a tokenizer or a data set may give beside the ids and their mask. None of it changes a decoder's answer.
_UNUSED_FIELDS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length")
_PROMPT_REMEDY = "Give a text, token ids or a tokenizer's output, or a list of those."
_MESSAGES_REMEDY = 'Give a text or a list of {"role": ..., "content": ...}, or a list of those.'


@dataclass(frozen=True, slots=True)
class Batch(Generic[T]):
    """The inputs of one call. A single input gets a single answer, and not a list of one."""

    items: list[T]
    is_single: bool


def read_prompts(prompt: object, options: dict[str, Any]) -> Batch[Prompt]:
    """The prompts of `generate`. Keywords from `generate(**tokenizer(text))` are taken out of `options`."""
    names = ("input_ids", "attention_mask", *_UNUSED_FIELDS)
    encoding = {name: options.pop(name) for name in names if name in options}
    if "input_ids" in encoding and prompt is not None:
        raise NybbleError("prompt and input_ids both give a prompt.", "Keep one of them.")
    if "input_ids" in encoding or encoding.get("attention_mask") is not None:
        prompt = {"input_ids": prompt} | encoding
    return read_inputs("prompt", prompt)


def read_inputs(name: str, value: object) -> Batch[Prompt]:
    """The argument `name`, which is a text, token ids or a tokenizer's output, or a list of those."""
    if isinstance(value, str):
        return Batch([check_type(name, value, str)], is_single=True)
    if isinstance(value, Mapping):
        return _read_encoding(name, value)
    items = _as_list(name, value, _PROMPT_REMEDY)
    if not items or not _is_container(items[0]):
        return Batch([check_type(name, items, list[int])], is_single=True)
    return Batch([_read_prompt(f"{name}[{index}]", item) for index, item in enumerate(items)], is_single=False)


def read_conversations(messages: object) -> Batch[list[Any]]:
    """The conversations of `chat`, each as a list of turns."""
    if isinstance(messages, str):
        return Batch([_read_turns("messages", messages)], is_single=True)
    items = _as_list("messages", messages, _MESSAGES_REMEDY)
    if not items or any(map(_is_turn, items)):
        return Batch([_read_turns("messages", items)], is_single=True)
    return Batch([_read_turns(f"messages[{index}]", item) for index, item in enumerate(items)], is_single=False)


def _read_prompt(name: str, value: object) -> Prompt:
    if not isinstance(value, Mapping):
        prompt: Prompt = check_type(name, value, Prompt)
        return prompt
    rows = _read_encoding(name, value).items
    if len(rows) != 1:
        raise NybbleError(f"{name} holds {len(rows)} prompts.", "Give a batch by itself, and not in a list.")
    return rows[0]


def _read_encoding(name: str, encoding: Mapping[Any, Any]) -> Batch[Prompt]:
    """The prompts in a tokenizer's output, without the padding that its mask marks."""
    if "input_ids" not in encoding:
        raise NybbleError(f"{name} is a dict without input_ids.", f"{_PROMPT_REMEDY} For messages, use chat.")
    for field in encoding:
        if field not in ("input_ids", "attention_mask", *_UNUSED_FIELDS):
            raise NybbleError(f"{name} has {field!r}, which is not read.", "Give only input_ids and attention_mask.")
    ids = _read_rows("input_ids", encoding["input_ids"], int)
    rows: list[Prompt] = list(ids.items)
    if encoding.get("attention_mask") is None:
        return Batch(rows, ids.is_single)

    masks = _read_rows("attention_mask", encoding["attention_mask"], bool | float).items
    if list(map(len, masks)) != list(map(len, rows)):
        raise NybbleError("attention_mask has another shape than the ids.", "Give the mask that came with them.")
    if not all(value in (0, 1) for mask in masks for value in mask):
        raise NybbleError("attention_mask holds other values than 0 and 1.", "Give the mask that came with the ids.")
    rows = [
        [id_ for id_, is_kept in zip(row, mask, strict=True) if is_kept]
        for row, mask in zip(ids.items, masks, strict=True)
    ]
    return Batch(rows, ids.is_single)


def _read_rows(name: str, value: object, number_type: Any) -> Batch[list[Any]]:
    """An array of one or two dimensions, as rows."""
    items = _as_list(name, value, "Give a tensor, an array or a list of numbers.")
    is_single = not items or not _is_container(items[0])
    return Batch(check_type(name, [items] if is_single else items, list[list[number_type]]), is_single)


def _read_turns(name: str, value: object) -> list[Any]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    turns = _as_list(name, value, _MESSAGES_REMEDY)
    if not turns:
        raise NybbleError(f"{name} is empty.", "Give at least one message.")
    for index, turn in enumerate(turns):
        if not _is_turn(turn):
            raise NybbleError(f"{name}[{index}] cannot be {reprlib.repr(turn)}.", _MESSAGES_REMEDY)
        if isinstance(turn, Mapping) and not isinstance(turn.get("tool_calls"), list | tuple | None):
            raise NybbleError(f"{name}[{index}] has tool_calls that are not a list.", "Give a list of calls.")
    return turns


def _as_list(name: str, value: Any, remedy: str) -> list[Any]:
    """The items of a list, an array or another iterable that has an order."""
    is_table = hasattr(value, "columns")  # a DataFrame, whose items are the names of its columns
    if is_table or not _is_container(value) or isinstance(value, str | bytes | bytearray | Mapping | Set):
        raise NybbleError(f"{name} cannot be {reprlib.repr(value)}.", remedy)
    items: list[Any] = check_type(name, value, list) if hasattr(value, "tolist") else list(value)
    return items


def _is_container(value: object) -> bool:
    """Whether it is a text or has items. A tensor without dimensions only claims to."""
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


def _is_turn(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")  # or a message from the OpenAI client
