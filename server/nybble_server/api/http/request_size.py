"""Measures a prepared request, and refuses one that would take too much."""

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.reply import Reply

MAX_SEQUENCE_ITEMS = 8 << 20
MAX_ANSWER_ITEMS = 16 << 20
MAX_REQUEST_BYTES = 384 << 20
_ITEMS_PER_LOGPROB = 8  # its JSON takes that many times the bytes of a token's text

# Upper estimates of what Python's objects take.
_BYTES_PER_BODY_BYTE = 12  # of decoded JSON that a reply keeps, such as schemas and metadata
_BYTES_PER_CONTAINER = 160
_BYTES_PER_TOKEN = 40
_BYTES_PER_RETURNED_ID = 24  # as JSON, with the copies that a write makes
_BYTES_PER_SEQUENCE = 2048


def measure(result: Reply | bytes, body: bytearray) -> int:
    """The memory that a request holds before its first token, at most. Raises a 413 for one past a limit."""
    if isinstance(result, bytes):
        nbytes = len(result)
    else:
        _check_sequences(result)
        _check_prompt_logprobs(result)
        _check_answer(result)
        nbytes = _held_bytes(result, body)
    if nbytes > MAX_REQUEST_BYTES:
        message = f"The request would hold {nbytes >> 20} MiB of the server's memory"
        raise ApiError(413, f"{message}. Split it into requests of at most {MAX_REQUEST_BYTES >> 20}.")
    return nbytes


def _check_sequences(reply: Reply) -> None:
    params = reply.choices[0].request.params
    shared = len(params.logit_bias) + len(params.stop_token_ids) + len(params.grammar or "")
    total = reply.num_samples * reply.num_prompt_tokens + len(reply.choices) * shared
    if total > MAX_SEQUENCE_ITEMS:
        message = f"The request's {len(reply.choices)} sequences hold {total} tokens, biases and characters of schema."
        raise ApiError(413, f"{message} Split it into requests of at most {MAX_SEQUENCE_ITEMS}.")


def _count_prompt_items(reply: Reply) -> int:
    """What `prompt_logprobs` adds to the size of an answer."""
    if reply.prompt_logprobs is None:
        return 0
    num_positions = reply.num_prompt_copies * reply.num_prompt_tokens
    return num_positions * (1 + reply.prompt_logprobs) * _ITEMS_PER_LOGPROB


def _check_prompt_logprobs(reply: Reply) -> None:
    num_items = _count_prompt_items(reply)
    if num_items > MAX_ANSWER_ITEMS:
        cause = f"prompt_logprobs asks for {num_items // _ITEMS_PER_LOGPROB} log-probabilities"
        remedy = "Lower it or n, or send fewer prompts at once."
        most = MAX_ANSWER_ITEMS // _ITEMS_PER_LOGPROB
        raise ApiError(413, f"{cause}, and an answer can have {most}. {remedy}", param="prompt_logprobs")


def _check_answer(reply: Reply) -> None:
    """An answer with no `max_tokens` is mostly far shorter than the context, so only the memory budget bounds it."""
    if reply.is_streamed:
        return
    num_tokens = sum(len(choice.request.prompt) for choice in reply.choices if choice.echo)
    if reply.has_max_tokens:
        num_tokens += sum(choice.request.params.max_tokens for choice in reply.choices)
    num_alternatives = reply.choices[0].request.params.logprobs
    num_logprobs = 0 if num_alternatives is None else 1 + num_alternatives
    most = (MAX_ANSWER_ITEMS - _count_prompt_items(reply)) // (1 + _ITEMS_PER_LOGPROB * num_logprobs)
    if num_tokens > most:
        cause = f"The answer may have {num_tokens} tokens with {num_logprobs} log-probabilities each"
        remedy = "Stream it, or lower n or max_tokens."
        raise ApiError(413, f"{cause}, and unstreamed it can have {most}. {remedy}", param="max_tokens")


def _held_bytes(reply: Reply, body: bytearray) -> int:
    decoded_bytes = _BYTES_PER_BODY_BYTE * len(body) + _BYTES_PER_CONTAINER * (body.count(b"{") + body.count(b"["))
    # The body is mostly either the prompts or something else that is kept.
    nbytes = max(decoded_bytes, _BYTES_PER_TOKEN * reply.num_prompt_tokens)
    nbytes += _BYTES_PER_SEQUENCE * len(reply.choices)
    for choice in reply.choices[:: reply.num_samples]:
        if choice.echo:
            nbytes += choice.echo.nbytes
    if reply.returns_token_ids:
        nbytes += _BYTES_PER_RETURNED_ID * (reply.num_samples - 1) * reply.num_prompt_tokens
    return nbytes
