import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from nybble import NybbleError
from nybble_model.storage.hub import resolve_model
from nybble_model.text.chat_template import ChatTemplate
from nybble_model.text.tokenizer import Tokenizer
from tests.models import SMOL, held_out_prose

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's conventions: a BOS, a space before the first word, and byte tokens for the unknown."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return Tokenizer(folder)


@given(st.text("ab \né漢🙂", min_size=1))
def test_token_bytes_spell_the_text(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        assert b"".join(tokenizer.prompt_bytes(tokenizer.encode(text))) == text.encode()


def test_a_word_keeps_its_space_in_the_middle_of_a_text(sentencepiece):
    assert [sentencepiece.token_bytes(id_) for id_ in sentencepiece.encode("a a")] == [b"<s>", b" a", b" a"]


def test_gemmas_added_runs_of_spaces_are_spaces(tmp_path):
    added = ["\n", "▁▁", "▁▁▁▁", "<b>"]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *added, "▁", "a"]
    merges = [("▁", "▁"), ("▁▁", "▁▁")]
    theirs = transformers.GemmaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=merges)
    theirs.add_tokens([tokenizers.AddedToken(piece, normalized=False, special=False) for piece in added])
    theirs.save_pretrained(tmp_path)
    ours, text = Tokenizer(tmp_path), "a\n    a  <b> a"
    ids = ours.encode(text, add_special_tokens=False)
    assert pieces.index("▁▁▁▁") in ids
    assert b"".join(map(ours.token_bytes, ids)).decode() == theirs.decode(ids) == text


@pytest.mark.hub
@pytest.mark.parametrize("model", [SMOL, "EleutherAI/pythia-160m", "openai-community/gpt2"])
def test_real_tokenizers_match_transformers(model):
    ours, text = Tokenizer(resolve_model(model).path), held_out_prose()
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    assert ours.encode(text) == theirs(text).input_ids and ours.named_tokens == theirs.special_tokens_map
    assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == text


@pytest.mark.parametrize(("template", "message"), [("{% for m in messages %}", "line 1"), ("", "never reads")])
def test_a_broken_template_is_refused_at_start(tiny, tmp_path, template, message):
    (tmp_path / "t.jinja").write_text(template)
    with pytest.raises(NybbleError, match=message):
        Tokenizer(tiny, tmp_path / "t.jinja")


def test_a_template_can_neither_leave_its_sandbox_nor_run_away():
    deeds = {
        "{{ messages.__class__.__mro__ }}": "unsafe",
        "{{ namespace(__html__=1) }}": "unsafe",
        "{{ 'a' * 10 ** (10 + messages | length) }}": "limit of time or memory",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "limit of time or memory",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
    }
    source = "".join(f"{{% if deed == {index} %}}{deed}{{% endif %}}" for index, deed in enumerate(deeds))
    template = ChatTemplate({"default": source + "fine"}, {})
    for index, message in enumerate(deeds.values()):
        with pytest.raises(NybbleError, match=message):
            template.render(HELLO, deed=index)
        assert template.render(HELLO) == "fine"


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_templates_render_as_in_transformers(tiny, tmp_path, options):
    source = """{{ eos_token }}{{ strftime_now("%Y") | length }}{{ tools | tojson(indent=1) }}{{ documents }}
    {% set seen = namespace(count=0) %}
    {% for m in messages %}
        {% if m.role == "system" %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {{ seen.count }}
        {% generation %}{{ dict(a=m.reasoning_content or 0) }} {{ m.content | trim }}{% endgeneration %}.
    {% endfor %}
    {{ add_generation_prompt }}
    """
    (tmp_path / "t.jinja").write_text(source)
    chat = [
        {"role": "system", "content": "a"},
        *HELLO,
        {"role": "assistant", "content": "b ", "reasoning_content": "c"},
    ]
    options = options | {"tools": [{"z": "<é>", "a": None}]}
    theirs = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template
    expected = theirs(chat, chat_template=source, tokenize=False, **options)
    assert Tokenizer(tiny, tmp_path / "t.jinja").render_chat(chat, **options) == expected


def test_a_git_lfs_pointer_is_named(tiny_copy):
    (tiny_copy / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(NybbleError, match="LFS"):
        Tokenizer(tiny_copy)


def test_half_a_surrogate_pair_is_refused(byte_level):
    with pytest.raises(NybbleError, match="surrogate"):
        byte_level.encode("a\ud800")


def test_a_git_lfs_pointer_is_not_taken_for_a_template(tiny, tiny_copy):
    (tiny_copy / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(NybbleError, match=r"chat_template\.jinja is a Git LFS pointer"):
        Tokenizer(tiny_copy)
    assert "Hello" in Tokenizer(tiny_copy, tiny / "chat_template.jinja").render_chat(HELLO)


def test_a_models_own_template_must_read_the_messages(tiny_copy):
    (tiny_copy / "chat_template.jinja").write_text("chatml")
    tokenizer = Tokenizer(tiny_copy)  # completions need no template
    with pytest.raises(NybbleError, match="never reads the messages"):
        tokenizer.render_chat(HELLO)
