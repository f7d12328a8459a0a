"""Finds where a chat's messages start among its tokens, for the snapshots of a model with recurrent state."""

from collections.abc import Sequence
from functools import cached_property

from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.conversation import Message

_SAMPLE = [{"role": "user", "content": "Hello"}]


class MessageStarts:
    """Knows a turn by the control token that opens it, such as `<|im_start|>`, which no message's text can hold.

    That takes no second rendering or tokenizing of the prompt. A template without such a token has no known starts.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def find(self, prompt: list[int], messages: Sequence[Message]) -> list[int]:
        """The starts at which a later prompt is likely to part from this one. The first is evicted last:

        - the second turn's: another conversation has the same system prompt;
        - that of the first answer to the user's last message: the next one makes a template drop reasoning from here;
        - that of the answer to come: the template writes it otherwise once it is history;
        - the last message's: it is edited, or another question follows the same history.
        """
        header = self._answer_header
        if not header:
            return []
        turns = [position for position, token_id in enumerate(prompt) if token_id == header[0]]
        answers = [position for position in turns if prompt[position : position + len(header)] == header]
        num_answers = 1  # since the user's last message, with the one to come
        for message in reversed(messages):
            if message.role == "user":
                break
            if message.role == "assistant" and message is not messages[-1]:  # the last may be continued
                num_answers += 1
        starts = [*turns[1:2], *answers[-num_answers:][:1], *reversed(turns[-2:])]
        return list(dict.fromkeys(starts))

    @cached_property
    def _answer_header(self) -> list[int]:
        """The token that opens an answer's turn, and the one after it, which begins the role."""
        try:
            texts = [self._tokenizer.render_chat(_SAMPLE, add_generation_prompt=flag) for flag in (False, True)]
        except NybbleError:
            return []
        opening = texts[1][len(texts[0]) :] if texts[1].startswith(texts[0]) else ""
        ids = self._tokenizer.encode(opening.lstrip(), add_special_tokens=False)
        return ids[:2] if ids and ids[0] in self._tokenizer.added_ids.values() else []
