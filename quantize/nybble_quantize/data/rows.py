"""What a record means: a text, a conversation or token ids, in the schemas in which data sets are published."""

import ast
import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nybble_model.errors import NybbleError, first_line
from nybble_quantize.data.conversations import Conversation, is_message, read_conversation

TokenIds = tuple[int, ...]
Row = str | list[dict[str, Any]] | TokenIds  # a list is a `Conversation`

FORMS = (
    'Give plain text, or rows with "text", "content", "messages", "conversations", "input_ids", "prompt" and '
    '"completion", or "instruction" and "output". --text-column names another column.'
)

# The fields of a record, best first: one that holds the whole row, or else the parts of one exchange.
_WHOLE = ("text", "messages", "conversations", "conversation", "input_ids", "content")
_SYSTEM = ("system", "system_prompt")
_REQUEST = ("instruction", "prompt", "question")
_REQUEST_INPUT = ("input", "context")
_ANSWER = ("output", "completion", "response", "answer")
_ENVELOPES = ("body", "request")  # of a request in OpenAI's batch files, and in a proxy's log
_MAIN_FIELDS = frozenset((*_WHOLE, *_REQUEST))
_KNOWN_FIELDS = _MAIN_FIELDS.union(_SYSTEM, _REQUEST_INPUT, _ANSWER, _ENVELOPES, ("attention_mask", "tools"))

_IGNORED_LABEL = -100  # torch's `ignore_index`
_MIN_MASK_LENGTH = 3  # fewer zeros and ones may be a start and an end token


def field_name(name: object) -> str:
    """A column's name or an object's key, without the case and the spaces that people vary."""
    return str(name).strip().lower()


def has_row_fields(names: Iterable[object], column: str | None) -> bool:
    """Whether records with these fields hold rows."""
    fields = set(map(field_name, names))
    if column is not None:
        return field_name(column) in fields
    return not fields.isdisjoint(_MAIN_FIELDS) or fields >= {"input", "output"}


def is_read(name: object, column: str | None) -> bool:
    """Whether a field can be part of a row, so that others need not be loaded."""
    return field_name(name) in _KNOWN_FIELDS or (column is not None and field_name(name) == field_name(column))


def rows_of(record: object, column: str | None, where: str) -> Iterator[Row]:
    """The rows in a record: none if it is blank, and several if it is a batch. Errors call the record `where`."""
    record = _as_plain(record)
    if is_blank(record):
        return
    if isinstance(record, Mapping):
        yield from _rows_of_fields(record, column, where)
    elif column is not None and not _is_list_of_records(record):
        raise NybbleError(f"{where} has no columns, so it has no {column!r}.", "Leave out --text-column.")
    elif isinstance(record, str):
        yield record
    elif not isinstance(record, list | tuple):
        raise NybbleError(f"{where} is {reprlib.repr(record)}, and not a text, a conversation or token ids.", FORMS)
    elif column is None and is_message(record[0]):
        yield read_conversation(record, where)
    elif isinstance(_as_plain(record[0]), int | float) and not is_blank(record[0]):
        yield _token_ids(record, where)
    else:
        for number, item in enumerate(record, 1):
            yield from rows_of(item, column, f"{where}, item {number}")


def is_blank(value: object) -> bool:
    """Whether a row or a field holds nothing. pandas writes a missing text as NaN or NA."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, list | tuple):
        return not value
    return value is None or type(value).__name__ == "NAType"


def _rows_of_fields(record: Mapping[Any, Any], column: str | None, where: str) -> Iterable[Row]:
    fields = {field_name(name): value for name, value in record.items()}
    if not has_row_fields(fields, column):
        for name in _ENVELOPES:
            if isinstance(fields.get(name), Mapping):
                answers = {key: fields[key] for key in _ANSWER if key in fields}
                return _rows_of_fields({**answers, **fields[name]}, column, where)
        lacking = "no text that nybble knows of" if column is None else f"no column {column!r}"
        names = ", ".join(map(reprlib.repr, list(record)[:12])) or "none"
        raise NybbleError(f"{where} has {lacking}. Its fields are {names}.", FORMS)

    fields = {name: _as_plain(value) for name, value in fields.items() if is_read(name, column)}
    fields = {name: value for name, value in fields.items() if not is_blank(value)}
    for name in _WHOLE if column is None else [field_name(column)]:
        if name in fields:
            return _rows_of_field(fields, name, where)
    return _exchange(fields, where) if column is None else []


def _rows_of_field(fields: dict[str, Any], name: str, where: str) -> Iterator[Row]:
    value = fields[name]
    where = f'{where}, field "{name}"'
    if name == "input_ids":
        mask = _parse_cell(fields.get("attention_mask"), where)
        value = _without_padding(_parse_cell(value, where), mask, where)
    elif name in ("messages", "conversations") or (name != "text" and _looks_like_messages(value)):
        value = _parse_cell(value, where)
    for row in rows_of(value, None, where):
        if isinstance(row, list):
            row = _with_system_and_tools(_with_answer(row, fields, where), fields, where)
        yield row


def _exchange(fields: dict[str, Any], where: str) -> list[Row]:
    """A request and its answer as a conversation. Either may be messages already. A lone request is a text."""
    request = _request(fields)
    answer = _first_of(fields, _ANSWER)
    if answer is None or request is None:
        lone = request if answer is None else answer
        return [] if lone is None else list(rows_of(lone, None, where))
    if _is_list_of_texts(request) and _is_list_of_texts(answer):  # a batch, as {"prompt": [...], "completion": [...]}
        columns = {name: value for name, value in fields.items() if isinstance(value, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise NybbleError(f"{where} has columns of different lengths.", "Give each prompt its answer.")
        records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return list(rows_of(records, None, where))

    messages: list[object] = []
    for role, part in (("user", request), ("assistant", answer)):
        if _looks_like_messages(part):
            part = _parse_cell(part, where)
        if isinstance(part, list | tuple) and is_message(part[0]):
            messages += part
        else:
            messages.append({"role": role, "content": part})
    return [_with_system_and_tools(read_conversation(messages, where), fields, where)]


def _request(fields: dict[str, Any]) -> Any:
    """A request, with all the text that the record gives along with it: a question, an input, passages of context."""
    request = _first_of(fields, (*_REQUEST, *_REQUEST_INPUT))
    if not isinstance(request, str):
        return request
    parts = [request]
    for name in (*_REQUEST, *_REQUEST_INPUT):
        value = fields.get(name)
        if _is_list_of_texts(value):
            parts += fields[name]
        elif isinstance(value, str) and value != request:
            is_rewording = name in _REQUEST and (request in value or value in request)  # as a filled template is
            if not is_rewording:
                parts.append(value)
    return "\n\n".join(parts)


def _with_answer(messages: list[dict[str, Any]], fields: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """A log may hold the assistant's answer beside the messages that it answers."""
    answer = _first_of(fields, _ANSWER)
    match answer:
        case {"choices": [{"message": message}, *_]}:  # a chat completion
            answer = message
        case str():
            answer = {"role": "assistant", "content": answer}
    if not messages or messages[-1]["role"] == "assistant" or not is_message(answer):
        return messages
    return [*messages, *read_conversation([answer], where)]


def _with_system_and_tools(messages: list[dict[str, Any]], fields: dict[str, Any], where: str) -> Conversation:
    system = _first_of(fields, _SYSTEM)
    if isinstance(system, str) and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, tools=_parse_cell(fields.get("tools"), f'{where}, field "tools"'))


def _token_ids(values: Iterable[Any], where: str) -> TokenIds:
    ids = tuple(map(_as_plain, values))
    is_mask = len(ids) >= _MIN_MASK_LENGTH and all(value in (0, 1) for value in ids)
    if is_mask or _IGNORED_LABEL in ids:
        cause = f"{where} looks like {'an attention mask' if is_mask else 'labels'}, and not token ids."
        raise NybbleError(cause, 'Give the ids alone, or dicts with "input_ids" and "attention_mask".')
    for value in ids:
        if type(value) is not int or value < 0:
            raise NybbleError(
                f"{where} holds {reprlib.repr(value)}, which is no token id.", "Use whole numbers from 0."
            )
    return ids


def _without_padding(ids: Any, mask: Any, where: str) -> Any:
    """The ids that an attention mask keeps, of one row or of each row of a batch."""
    ids, mask = _as_plain(ids), _as_plain(mask)
    if mask is None or not isinstance(ids, list | tuple):
        return ids
    if not isinstance(mask, list | tuple) or len(mask) != len(ids):
        raise NybbleError(
            f"{where} has another shape than its attention_mask.", "Give both as the tokenizer made them."
        )
    return [_without_padding(item, kept, where) for item, kept in zip(ids, mask, strict=True) if _as_plain(kept)]


def _parse_cell(value: Any, where: str) -> Any:
    """A table's cell holds a list as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:  # the last two: deep nesting
        raise NybbleError(f"{where} is not valid JSON ({first_line(error)}).", FORMS) from None


def _looks_like_messages(value: object) -> bool:
    if not isinstance(value, str) or not value.startswith("["):
        return False
    try:
        return is_message(_parse_cell(value, "")[0])
    except (NybbleError, IndexError):
        return False


def _first_of(fields: dict[str, Any], names: Iterable[str]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _is_list_of_records(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _as_plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
