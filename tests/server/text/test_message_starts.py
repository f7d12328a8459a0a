"""Where the text package says that a chat's messages start."""

import pytest

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine.plan import StateSlots
from nybble_server.text.conversation import Message
from nybble_server.text.message_starts import MessageStarts
from tests.models import save_tokenizer
from tests.server.api.scripted import scripted


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def turns_found(tokenizer, roles, **variables):
    """The indices of the turns whose starts are found."""
    messages = [Message(role=role, content="Some words") for role in roles.split()]
    variables = variables or {"add_generation_prompt": True}
    prompt = tokenizer.encode(tokenizer.render_chat([each.for_template() for each in messages], **variables))
    turns = [position for position, token_id in enumerate(prompt) if token_id == tokenizer.added_ids["<|start|>"]]
    return [turns.index(start) for start in MessageStarts(tokenizer).find(prompt, messages)]


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("user", [1, 0]),
        ("system user", [1, 2]),
        ("system user assistant user assistant user", [1, 6, 5]),
        ("system user assistant user assistant tool tool assistant tool", [1, 4, 9, 8]),
    ],
)
def test_they_are_those_where_a_later_prompt_may_part_the_likeliest_first(tokenizer, roles, expected):
    assert turns_found(tokenizer, roles) == expected


def test_a_continued_message_is_the_answer_to_come(tokenizer):
    assert turns_found(tokenizer, "system user assistant user assistant", continue_final_message=True) == [1, 4, 3]


def test_a_template_without_a_token_for_turns_has_none(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'ai:' if add_generation_prompt }}"
    save_tokenizer(tmp_path, template)
    assert turns_found(Tokenizer(tmp_path), "system user") == []


def test_every_chat_protocol_sends_them_and_a_quoted_token_is_no_start(tmp_path):
    question = {"role": "user", "content": "What is <|start|>?"}
    messages = [{"role": "system", "content": "Be brief."}, question]
    with scripted(tmp_path, "qwen3", states=StateSlots(num_running=4, num_snapshots=4, max_drafts=0)) as model:
        for ask in (
            lambda: model.openai.chat.completions.create(model="m", messages=messages, n=2),
            lambda: model.openai.responses.create(model="m", input=messages),
            lambda: model.anthropic.messages.create(model="m", system="Be brief.", messages=[question], max_tokens=9),
        ):
            model.request = None
            ask()
            rests = [model.tokenizer.decode(model.request.prompt[start:]) for start in model.request.message_starts]
            assert [rest.partition("\n")[0] for rest in rests] == ["<|start|>user", "<|start|>assistant"]
