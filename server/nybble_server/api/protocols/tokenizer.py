"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, Any

import fastapi
from pydantic import Field, PlainValidator, StrictInt
from typing_extensions import TypedDict

from nybble_server.api.protocols.body import Many, ModelBody
from nybble_server.api.protocols.chat import ConversationBody
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.chat_processor import ChatProcessor

MAX_TOKENIZE_CHARS = 2 << 20
MAX_DETOKENIZE_IDS = 1 << 18

router = fastapi.APIRouter(route_class=JsonRoute, tags=["Tokenizer"], responses=error_responses())


class TokenizeBody(ModelBody):
    """A text to tokenize."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ModelBody, ConversationBody):
    """A conversation whose prompt is to be tokenized."""

    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    """Token ids to turn into text."""

    tokens: Annotated[Many[StrictInt], Field(max_length=MAX_DETOKENIZE_IDS)]


class Tokenized(TypedDict):
    """A text's token ids, and if asked for, the vocabulary's spelling of each."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    """The text of some token ids, special tokens included."""

    prompt: str


def _text_or_chat(fields: dict[str, Any]) -> TokenizeBody | TokenizeChatBody:
    """A plain union would report the faults of both forms, and name neither's field."""
    if fields.get("messages") is None:
        return TokenizeBody.model_validate(fields)
    return TokenizeChatBody.model_validate(fields)


_AnyTokenizeBody = Annotated[
    TokenizeBody | TokenizeChatBody,
    PlainValidator(_text_or_chat, json_schema_input_type=TokenizeBody | TokenizeChatBody),
    fastapi.Body(examples=[{"prompt": "Hello", "return_token_strs": True}]),
]


@router.post("/tokenize")
def tokenize(body: _AnyTokenizeBody, context: Context) -> Tokenized:
    """Tokenize a text, or a conversation as a chat would."""
    model = context.chat.model
    if isinstance(body, TokenizeBody):
        body.refuse({"sanitize_control_tokens": ()})
        _check_length(body.prompt)
        ids = model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    else:
        ids = encode_chat(context.chat, body)
    spellings = None
    if body.return_token_strs:
        spellings = [model.tokenizer.spelling(token_id) for token_id in ids]
    return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": ids, "token_strs": spellings}


@router.post("/detokenize")
def detokenize(
    body: Annotated[DetokenizeBody, fastapi.Body(examples=[{"tokens": [100, 101]}])], context: Context
) -> Detokenized:
    """Turn token ids into text."""
    model = context.chat.model
    model.check_ids(body.tokens, "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}


def encode_chat(chat: ChatProcessor, body: ConversationBody) -> list[int]:
    """The token ids of a conversation's prompt, which may be longer than the context."""
    return chat.prompts.build(body.conversation(), _check_length, add_special_tokens=body.add_special_tokens).ids


def _check_length(text: str) -> None:
    if len(text) > MAX_TOKENIZE_CHARS:
        raise RequestError(f"The text has {len(text)} characters.", f"Send {MAX_TOKENIZE_CHARS} at most.", "prompt")
