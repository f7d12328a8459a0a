"""`push`, through the real client against a stand-in Hub on loopback."""

import json
import logging
import re
import shutil
import traceback
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import transformers
import typer
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import nybble
from nybble import NybbleError, pushing
from nybble.cli import push as push_command
from tests.mock_hub import MockHub
from tests.models import edit_json

BASE_CARD = b"---\nlicense: other\nlicense_name: tiny-1.0\nbase_model: org/older\n---\n# Tiny\n"
FORMAT_1 = Path(__file__).parents[1] / "released" / "format-1"
push = partial(pushing.push, progress=False)


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny):
    with MockHub() as hub:
        hub.use_in_this_process(monkeypatch, tmp_path / "home")
        hub.add_repo("org/tiny", tiny).files |= {"README.md": BASE_CARD, "MODEL_LICENSE": b"Be kind."}
        yield hub


def card_of(hub, repo_id="me/q"):
    return huggingface_hub.ModelCard(hub.repos[repo_id].files["README.md"].decode())


def writes(hub):
    return [request for request in hub.requests if request[0] in ("POST", "PUT")]


def test_a_hub_model_is_quantized_pushed_and_opened_by_its_new_id(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)
    folder = nybble.quantize("org/tiny", tmp_path / "q", method="rtn", allocation="uniform", progress=False)
    assert push(folder, "me/q") == f"{hub.url}/me/q"
    repo, card = hub.repos["me/q"], card_of(hub)
    assert repo.is_private and len(repo.messages) == 1
    assert set(repo.files) == {".gitattributes", "MODEL_LICENSE", *(path.name for path in folder.iterdir())}
    summary = nybble.inspect("me/q")
    assert summary == nybble.inspect(folder) | {"model": "me/q"}

    stated = {"base_model": "org/tiny", "base_model_relation": "quantized", "license": "other"}
    exported = nybble.export("me/q", tmp_path / "dense", progress=False)
    push(exported, "me/dense")
    for each in (card, huggingface_hub.ModelCard.load(folder / "README.md"), card_of(hub, "me/dense")):
        assert each.data.to_dict().items() >= (stated | {"license_name": "tiny-1.0"}).items()
        assert f"KL divergence {summary['evidence']['kl']:.4f}" in each.text and "rtn at --bits 4" in each.text
        assert str(tmp_path) not in str(each)
    for words in ("nybble serve me/q\n", 'LLM("me/q")', "import nybble.hf", f"{summary['bits_per_weight']:.2f} bits"):
        assert words in card.text
    assert 'from_pretrained("me/dense")' in card_of(hub, "me/dense").text
    assert "nybble.hf" not in card_of(hub, "me/dense").text and card_of(hub, "me/dense").data.library_name != "nybble"
    with pytest.raises(NybbleError, match="is the model that this one was made from"):
        push(folder, "org/tiny", overwrite=True)


def test_the_command_makes_a_public_repository_only_when_asked(hub, packed):
    app = typer.Typer()
    app.command()(push_command.push)
    result = CliRunner().invoke(app, [str(packed), "me/q", "--public", "--base-model", "org/tiny"])
    assert result.stdout == f"{hub.url}/me/q\n" and not hub.repos["me/q"].is_private
    assert (card_of(hub).data.base_model, card_of(hub).data.license_name) == ("org/tiny", "tiny-1.0")


@pytest.mark.parametrize("is_private", [True, False])
def test_a_push_never_changes_who_can_see_a_repository(hub, packed, is_private):
    repo = hub.add_repo("me/q", {}, is_private=is_private)
    with pytest.raises(NybbleError, match="exists and is (private|public), but"):
        push(packed, "me/q", private=not is_private)
    assert not writes(hub)
    push(packed, "me/q")
    assert repo.is_private == is_private and "nybble.json" in repo.files


def test_stray_files_stay_at_home(hub, packed, packed_copy, caplog):
    strays = [".env", "license.key", "notes.txt", "model.safetensors", "model-00009-of-00009.safetensors", "own.py"]
    for name in [*strays, "LICENSE"]:
        (packed_copy / name).write_text("mine")
    (packed_copy / ".git").mkdir()
    push(packed_copy, "me/q")
    assert set(hub.repos["me/q"].files) == {".gitattributes", "LICENSE", *(path.name for path in packed.iterdir())}
    assert all(repr(name) in caplog.text for name in strays)


@pytest.mark.parametrize(
    ("name", "text"), [("README.md", f"token={MockHub.READ_TOKEN}"), ("LICENSE", "-----BEGIN RSA PRIVATE KEY-----")]
)
def test_a_secret_in_one_of_the_models_files_stops_the_push(hub, packed_copy, name, text):
    (packed_copy / name).write_text(text)
    with pytest.raises(NybbleError, match=f"{name} holds an access token or a private key"):
        push(packed_copy, "me/q")
    assert not hub.requests


def flip_last_byte(folder):
    path = min(folder.glob("*.safetensors"))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "checksum"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "safetensors"),
        (lambda folder: (folder / "nybble.json").unlink(), "nybble.json|incomplete"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), "was changed"),
        (lambda folder: (folder / "README.md").write_text("---\nlicense: [\n---\n"), "metadata in .* cannot be read"),
        (shutil.rmtree, "There is no folder"),
    ],
)
def test_a_damaged_checkpoint_is_not_pushed(hub, packed_copy, damage, message):
    damage(packed_copy)
    with pytest.raises(NybbleError, match=message):
        push(packed_copy, "me/q")
    assert not hub.requests


def test_neither_a_damaged_export_nor_an_unfinished_run_nor_the_original_is_pushed(hub, tiny, packed, tmp_path):
    flip_last_byte(nybble.export(packed, tmp_path / "dense", progress=False))
    (tmp_path / ".half.nybble-partial").mkdir()
    (tmp_path / ".half.nybble-partial" / "journal.json").write_text("{}")
    for folder, message in {tmp_path / "dense": "checksum", tmp_path / "half": "unfinished", tiny: "neither"}.items():
        with pytest.raises(NybbleError, match=message):
            push(folder, "me/q")
    assert not hub.requests


def test_a_second_push_removes_the_first_ones_files_and_keeps_the_owners(hub, packed):
    push(packed, "me/q")
    repo = hub.repos["me/q"]
    first = dict(repo.files)
    index = json.loads(first["nybble.safetensors.index.json"])
    index["weight_map"]["older"] = "model-00001-of-00009.safetensors"
    repo.files["nybble.safetensors.index.json"] = json.dumps(index).encode()
    repo.files |= {"model-00001-of-00009.safetensors": b"stale", "added_tokens.json": b"{}"}
    repo.files["README.md"] = first["README.md"].replace(b"---\n", b"---\nlanguage: fr\n", 1) + b"\nWritten there.\n"
    owners = {"LICENSE": b"mine", "plot.png": b"mine", "extra.safetensors": b"mine"}
    repo.files |= owners
    push(packed, "me/q", commit_message="Again")
    assert repo.files == first | owners | {"README.md": repo.files["README.md"]} and repo.messages[1:] == ["Again"]
    card = card_of(hub)
    assert card.data.language == "fr" and card.text.count("Written there.") == card.text.count("How to load it") == 1


@pytest.mark.parametrize("holds", ["the original", "another source", "another format", "GGUF"])
def test_another_model_is_replaced_only_with_overwrite(hub, tiny, packed, packed_copy, tmp_path, holds):
    namesake = nybble.inspect(packed)["source"] | {"digest": "sha256:" + "0" * 64}
    edit_json(packed_copy / "nybble.json", source=namesake)
    contents = {"the original": tiny, "another source": packed_copy, "GGUF": {"q4/model.gguf": b"x"}}
    repo = hub.add_repo("me/q", contents.get(holds) or nybble.export(packed, tmp_path / "dense", progress=False))
    repo.files["README.md"] = BASE_CARD
    with pytest.raises(NybbleError, match="holds another model.*--overwrite"):
        push(packed, "me/q")
    assert not writes(hub)
    push(packed, "me/q", overwrite=True)
    assert set(repo.files) - {"q4/model.gguf"} == {path.name for path in packed.iterdir()}
    assert card_of(hub).data.base_model is None and "# Tiny" not in card_of(hub).text


def test_a_failed_or_overtaken_push_leaves_the_repository_as_it_was(hub, packed_copy):
    repo = hub.add_repo("me/q", {})
    weights = min(packed_copy.glob("*.safetensors"))
    for interference, message in [
        (lambda: 400, "Could not upload to me/q: .*HTTP 400"),
        (lambda: repo.files.update(theirs=b"x"), "changed during the push"),
        (weights.touch, "changed while it was being read"),
    ]:
        hub.large_files.clear()
        hub.on_upload = interference
        with pytest.raises(NybbleError, match=message):
            push(packed_copy, "me/q")
        assert set(repo.files) <= {"theirs"}
    repo.files[".gitignore"] = b"nybble.json"
    repo.ignored = {"nybble.json"}
    with pytest.raises(NybbleError, match="did not keep nybble.json"):
        push(packed_copy, "me/q")


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (None, "needs a Hugging Face token.*hf auth login"),
        (MockHub.READ_TOKEN, "HTTP 403.*may write"),
        ("hf_expiredexpired", "HTTP 401.*may write"),
        ("hf_expired\nexpired", "holds a space"),
        (b"hf_expiredexpired", "token cannot be of type bytes"),
    ],
)
def test_a_bad_token_is_explained_and_never_shown(hub, packed, monkeypatch, caplog, token, message):
    monkeypatch.delenv("HF_TOKEN")
    with caplog.at_level(logging.DEBUG), pytest.raises(NybbleError, match=message) as caught:
        push(packed, "me/q", token=token)
    assert not re.search("hf_(read|expired)", "".join(traceback.format_exception(caught.value)) + caplog.text)
    assert "me/q" not in hub.repos


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"repo_id": bad}, "not a Hub id") for bad in ("q", "a/b/c", "me/a b", "https://hf.co/me/q", "", None)),
        ({"private": "no"}, "private cannot be"),
        ({"base_model": "org/absent"}, "has no model org/absent"),
    ],
)
def test_bad_arguments_are_refused(hub, packed, arguments, message):
    with pytest.raises(NybbleError, match=message):
        push(packed, **{"repo_id": "me/q"} | arguments)
    assert not writes(hub)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_users_own_text_and_metadata_are_kept(hub, packed_copy, encoding):
    path = packed_copy / "README.md"
    text = path.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nGrüße.\n"
    path.write_text(text, encoding=encoding, newline="\r\n")
    push(packed_copy, "me/q")
    card = card_of(hub)
    assert card.data.license == "mit" and card.text.endswith("Grüße.\n") and 'LLM(".")' not in card.text


def test_names_stay_text_in_the_card(hub, packed_copy):
    hostile = "x\n---\nlicense: mit\n```\n# <img src=x> [a](b) | **c** $d$"
    manifest = json.loads((packed_copy / "nybble.json").read_text())
    recipe = manifest["recipe"] | {"serve_flags": hostile, "overrides": [hostile]}
    edit_json(packed_copy / "nybble.json", source=manifest["source"] | {"model": hostile}, recipe=recipe)
    hub.repos["org/tiny"].files["README.md"] = f"---\nlicense: {json.dumps(hostile)}\n---\n".encode()
    push(packed_copy, "me/q", base_model="org/tiny")
    page = MarkdownIt("commonmark").enable("table").render(card_of(hub).text)
    assert card_of(hub).data.license == hostile
    assert not re.search("<(img|a|strong|hr)", page) and page.count("<h1>") == 1 and page.count("<pre>") == 3


def test_a_format_1_checkpoint_gets_a_new_card_and_loses_its_local_paths(hub, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "old")
    edit_json(folder / "nybble.json", source={"model": "/home/ann/llama", "revision": None})
    edit_json(folder / "config.json", _name_or_path="/home/ann/llama")
    old_text = "# llama\n\nA checkpoint made by nybble. Run `nybble serve .` for a model of these weights.\n"
    (folder / "README.md").write_text(old_text)
    for _ in range(2):
        push(folder, "me/q")
    assert not any(b"/home/ann" in data for data in hub.repos["me/q"].files.values())
    assert "nybble serve .`" not in card_of(hub).text and nybble.inspect("me/q")["source"]["model"] == "llama"


def test_a_packed_model_that_transformers_saved_is_pushed_too(hub, packed, tmp_path):
    import nybble.hf

    transformers.AutoModelForCausalLM.from_pretrained(packed).save_pretrained(tmp_path / "saved")
    with pytest.raises(NybbleError, match="has no tokenizer"):
        push(tmp_path / "saved", "me/q")
    transformers.AutoTokenizer.from_pretrained(packed).save_pretrained(tmp_path / "saved")
    for _ in range(2):
        push(tmp_path / "saved", "me/q", base_model="org/tiny")
    assert "import nybble.hf" in card_of(hub).text and "Its loss was not measured" in card_of(hub).text
    assert nybble.inspect("me/q")["layers"]["model.layers.0.mlp.up_proj"]["bits"] == 4
    assert "# tiny at " in card_of(hub).text

    earlier = json.loads(hub.repos["me/q"].files["nybble_origin.json"])
    hub.repos["me/q"].files["nybble_origin.json"] = json.dumps(earlier | {"num_parameters": 7}).encode()
    with pytest.raises(NybbleError, match="holds another model"):  # though its folder had the same name
        push(tmp_path / "saved", "me/q")


def test_a_tag_that_yaml_reads_as_a_number_costs_no_tag(hub, packed_copy):
    (packed_copy / "README.md").write_text("---\ntags: [mine, 2025]\n---\n")
    push(packed_copy, "me/q")
    assert card_of(hub).data.tags[-2:] == ["mine", "2025"]
