"""The files beside a checkpoint's weights are copied with it, and are checked before it is used."""

import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nybble
from nybble import LLM, NybbleError
from nybble_model.storage.companions import companion_files
from nybble_model.storage.digests import meaning_digest
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.manifest import read_manifest
from tests.models import TEMPLATE, edit_json
from tests.plug_in import forget_plug_in

OTHER_ROPE = {"rope_type": "default", "rope_theta": 20000.0}
COMPANIONS = {
    "LICENSE": b"terms\r\n",
    "Notice.txt": b"\xa9 somebody",
    "USE_POLICY.md": b"policy",
    "tokenizer.model": b"\x00\xff",
    "merges.txt": b"a b\n",
    "additional_chat_templates/tool_use.jinja": TEMPLATE.encode(),
}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


def add(folder, name, data):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: edit_json(f / "config.json", rope_parameters=OTHER_ROPE), "config.json was changed.*--hf-overrides"),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=7), "generation_config.json was changed"),
        (lambda f: (f / "generation_config.json").unlink(), "generation_config.json is missing"),
        (lambda f: edit_json(f / "tokenizer.json", decoder=None), "tokenizer.json was changed.*--tokenizer"),
        (lambda f: edit_json(f / "tokenizer_config.json", eos_token="a"), "tokenizer_config.json was changed"),
        (lambda f: add(f, "chat_template.jinja", f"{TEMPLATE} ".encode()), "jinja was changed.*--chat-template"),
        (lambda f: add(f, "chat_template.jinja", f"{TEMPLATE}\n\n".encode()), "jinja was changed"),
        (lambda f: add(f, "special_tokens_map.json", b'{"eos_token": "a"}'), "special_tokens_map.json was added"),
        (lambda f: add(f, "additional_chat_templates/tool_use.jinja", b"x"), "tool_use.jinja was added"),
        (lambda f: add(f, "tokenizer.json", b"{"), "tokenizer.json was changed"),
    ],
)
def test_a_changed_file_is_refused_by_all_that_use_the_checkpoint(packed_copy, tmp_path, change, message):
    change(packed_copy)
    for use in (LLM, nybble.evaluate, lambda folder: nybble.export(folder, tmp_path / "out")):
        with pytest.raises(NybbleError, match=message):
            use(packed_copy)
    assert any(" was " in note or "missing" in note for note in nybble.inspect(packed_copy)["warnings"])


def test_a_changed_rotation_in_the_manifest_is_refused(tiny, tmp_path):
    packed = nybble.quantize(tiny, tmp_path, samples=0, progress=False)
    layers = json.loads((packed / "nybble.json").read_text())["layers"]
    layers["model.layers.1.self_attn.o_proj"]["transform"]["hadamard"] //= 2
    edit_json(packed / "nybble.json", layers=layers)
    with pytest.raises(NybbleError, match="layers in .*nybble.json were changed"):
        LLM(packed)


def test_a_clone_without_git_lfs_is_told_so(packed_copy):
    add(packed_copy, "tokenizer.json", b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(NybbleError, match="git lfs pull"):
        LLM(packed_copy)


def test_a_file_that_a_flag_replaces_is_not_checked(tiny, packed_copy):
    add(packed_copy, "chat_template.jinja", b"other")
    assert LLM(packed_copy, chat_template=tiny / "chat_template.jinja").generate("a", max_tokens=1).token_ids
    (packed_copy / "tokenizer.json").unlink()
    assert LLM(packed_copy, tokenizer=tiny).generate("a", max_tokens=1).token_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_that_were_only_saved_again_or_decide_nothing_pass(packed_copy, encoding):
    for path in packed_copy.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
        path.write_text(text.replace("10000.0", "10000"), encoding=encoding, newline="\r\n")
    (packed_copy / "chat_template.jinja").write_text(TEMPLATE + "\n", encoding=encoding, newline="\r\n")
    for name in ("README.md", "LICENSE", ".gitattributes", "config.json~", "tokenizer.model"):
        add(packed_copy, name, b"anything")
    check_files(packed_copy, read_manifest(packed_copy))
    assert nybble.inspect(packed_copy)["warnings"] == []


@given(first=JSON_VALUES, second=JSON_VALUES, indent=st.sampled_from([None, 1, "\t"]))
def test_json_files_have_one_digest_exactly_if_they_hold_the_same(tmp_path_factory, first, second, indent):
    path = tmp_path_factory.getbasetemp() / "digest.json"

    def digest(value, **style):
        path.write_text(json.dumps({"key": value}, **style), encoding="utf-8")
        return meaning_digest(path)

    assert digest(first) == digest(first, indent=indent, sort_keys=True, ensure_ascii=False)
    assert (digest(first) == digest(second)) == (
        json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    )


def test_companions_follow_a_model_into_its_checkpoint_and_its_export(tiny_copy, tmp_path):
    for name, data in COMPANIONS.items():
        add(tiny_copy, name, data)
    for name in ("train.log", ".env", "modeling_llama.py"):
        add(tiny_copy, name, b"not for others")
    packed = nybble.quantize(tiny_copy, tmp_path / "packed", samples=0, progress=False)
    (tmp_path / "dense").mkdir()
    for folder in (packed, nybble.export(packed, tmp_path / "dense")):
        assert {name: (folder / name).read_bytes() for name in COMPANIONS} == COMPANIONS
        assert not any(path.is_file() and path.read_bytes() == b"not for others" for path in folder.iterdir())
        assert set(transformers.AutoTokenizer.from_pretrained(folder).chat_template) == {"default", "tool_use"}


def test_only_a_listings_top_folder_and_its_templates_hold_companions():
    wanted = ["LICENSE.txt", "additional_chat_templates/rag.jinja", "tokenizer.json"]
    others = ["original/LICENSE", "onnx/tokenizer.json", "license-plates.safetensors", "README.md", "config.json"]
    assert companion_files(wanted + others) == wanted


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModel", "LlamaForSequenceClassification"])
def test_transformers_refuses_a_checkpoint_that_it_would_fill_at_random(packed_copy, loader, options, monkeypatch):
    forget_plug_in(monkeypatch)
    with pytest.raises(ValueError, match="first run `import nybble.hf`"):
        getattr(transformers, loader).from_pretrained(packed_copy, **options)
    edit_json(packed_copy / "config.json", transformers_weights=...)  # as saving the config again does
    with pytest.raises(OSError, match="no file named model.safetensors"):
        getattr(transformers, loader).from_pretrained(packed_copy, **options)


def test_nothing_in_a_checkpoint_names_a_local_path(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "secret-project" / "model")
    edit_json(source / "config.json", _name_or_path=str(source))
    (source.parent / "text.txt").write_text("Some text. " * 50)
    settings = {"calibration": source.parent / "text.txt", "samples": 1, "seq_len": 32, "progress": False}
    packed = nybble.quantize(source, source.parent / "packed", **settings)
    for folder in (packed, nybble.export(packed, source.parent / "dense")):
        assert [path.name for path in folder.iterdir() if b"secret-project" in path.read_bytes()] == []


def test_the_sources_config_in_a_checkpoint_is_named_as_the_cause(tiny, packed_copy):
    (packed_copy / "config.json").write_bytes((tiny / "config.json").read_bytes())
    with pytest.raises(NybbleError, match=r"Restore the config\.json"):
        nybble.LLM(packed_copy)
