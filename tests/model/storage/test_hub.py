"""Hub ids, through the real client against a stand-in Hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from nybble import NybbleError
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.manifest import read_manifest
from tests.models import save_model

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "a" * 40: "a" * 40, "b" * 40: "b" * 40}
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "own.py"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        match = re.fullmatch(r"(?:/api/models)?/org/([^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?", path)
        if not match or match[1] == "absent":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        if (commit := self.server.commits.get(revision or "main")) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files | ({"config.json": b'{"model_type": "bert"}'} if repo == "bert" else {})
        if action == "tree" and repo == "mirrored":
            return self.answer(404, {})
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": f"org/{repo}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if repo == "gated":
            return self.answer(403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if name in self.server.failing:
            return self.answer(400, {})
        self.server.fetched.add(name)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    folder = save_model(tmp_path / "source", shard_size="200KB")
    (folder / "README.md").write_text("The card.")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.wanted = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.files, server.fetched = server.wanted | dict.fromkeys(UNWANTED, b"x"), set()
        server.failing, server.commits = set(), dict(COMMITS)
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def resolve(name, revision=None, config_only=False, prelude="", **variables):
            """In a process of its own, because the client reads its settings on import."""
            code = prelude + (
                "from nybble_model.storage.hub import NybbleError, resolve_model\n"
                f"try: print(resolve_model({name!r}, {revision!r}, config_only={config_only}).revision)\n"
                "except NybbleError as error: print(error)"
            )
            env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
            done = subprocess.run([sys.executable, "-c", code], env=env | variables, text=True, capture_output=True)
            assert done.returncode == 0 and "%|" not in done.stderr, done.stderr  # no progress bar in a log
            server.log = done.stderr
            return done.stdout.strip()

        server.resolve = resolve
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded_and_then_work_offline(hub):
    assert hub.resolve("org/model") == COMMITS["main"]
    assert hub.fetched == set(hub.wanted)
    assert hub.resolve("org/model", "v2") == COMMITS["v2"]
    assert hub.resolve("org/model", HF_HUB_OFFLINE="1") == COMMITS["main"]
    hub.shutdown()
    hub.server_close()
    assert hub.resolve("org/model", "v2") == COMMITS["v2"]
    assert "not in the cache" in hub.resolve("org/other")


def test_the_download_of_the_weights_counts_the_bytes_of_all_that_are_missing(hub):
    prelude = (
        "import sys; from nybble_model.progress import reporting_to\n"
        "class Display:\n"
        "    def show(self, status): print(*(f'{s.name} {s.done}/{s.total}' for s in status.stages), file=sys.stderr)\n"
        "job = reporting_to(Display(), 'Job'); job.__enter__()\n"
    )
    hub.resolve("org/model", prelude=prelude)
    nbytes = sum(len(data) for name, data in hub.wanted.items() if name.endswith(".safetensors"))
    counts = [int(done) for done in re.findall(rf"Downloading the weights (\d+)/{nbytes}", hub.log)]
    assert counts[0] == 0 and len(counts) > 2 and counts == sorted(counts)
    hub.resolve("org/model", prelude=prelude)
    assert "Downloading the weights" not in hub.log


def test_a_mirror_that_gives_no_tree_of_a_commit_will_do(hub):
    assert hub.resolve("org/mirrored") == COMMITS["main"]
    assert hub.fetched == set(hub.wanted)


@pytest.mark.parametrize("lost", ["generation_config.json", "tokenizer.json", "model-00002"])
def test_a_download_that_lost_a_file_is_refused_until_it_is_whole(hub, lost):
    hub.failing = {name for name in hub.files if name.startswith(lost)}
    assert "could not be downloaded" in hub.resolve("org/model")
    assert "not in the cache in full" in hub.resolve("org/model", HF_HUB_OFFLINE="1")
    hub.failing = set()
    assert hub.resolve("org/model") == COMMITS["main"] and hub.fetched == set(hub.wanted)


def publish_new_commit(hub):
    """Main moves to a commit whose second shard cannot be downloaded."""
    commit = "c" * 40
    hub.commits |= {"main": commit, commit: commit}
    hub.failing = {name for name in hub.files if name.startswith("model-00002")}
    hub.files |= dict.fromkeys(hub.failing, b"new")
    return commit


def test_the_last_whole_commit_stands_in_for_one_whose_download_fails(hub):
    hub.resolve("org/model")
    hub.resolve("org/model", "v2")
    new = publish_new_commit(hub)
    assert hub.resolve("org/model") == COMMITS["main"]
    assert f"earlier commit {COMMITS['main']}" in hub.log and new in hub.log
    assert hub.resolve("org/model", HF_HUB_OFFLINE="1") == COMMITS["main"]
    assert "could not be downloaded" in hub.resolve("org/model", new)
    hub.failing = set()
    assert hub.resolve("org/model") == hub.resolve("org/model", HF_HUB_OFFLINE="1") == new


def test_the_last_whole_commit_is_found_after_another_program_moved_the_ref(hub):
    hub.resolve("org/model")
    publish_new_commit(hub)
    other_program = "import huggingface_hub; huggingface_hub.hf_hub_download('org/model', 'config.json')\n"
    assert hub.resolve("org/model", prelude=other_program) == COMMITS["main"]
    assert hub.resolve("org/model", HF_HUB_OFFLINE="1") == COMMITS["main"] and "earlier commit" in hub.log


def test_another_branch_never_stands_in(hub):
    hub.resolve("org/model", "v2")
    new = publish_new_commit(hub)
    assert hub.resolve("org/model", config_only=True) == new
    assert "could not be downloaded" in hub.resolve("org/model")


def test_a_full_disk_is_named_and_what_it_left_is_not_taken_for_the_model(hub):
    weights_go_to_a_full_disk = (
        "from huggingface_hub import file_download as client\n"
        "get, full = client.http_get, open('/dev/full', 'wb', buffering=0)\n"
        "client.http_get = lambda url, file, **rest: get(url, full if 'safetensors' in url else file, **rest)\n"
    )
    assert re.search("the disk of .* is full.*HF_HOME", hub.resolve("org/model", prelude=weights_go_to_a_full_disk))
    assert "not in the cache in full" in hub.resolve("org/model", HF_HUB_OFFLINE="1")


def test_only_the_weights_that_transformers_takes_are_downloaded_and_none_beside_an_adapter(hub):
    hub.files["adapter_config.json"] = b"{}"
    assert "PEFT adapter" in hub.resolve("org/tuned") and not hub.fetched
    del hub.files["adapter_config.json"]
    hub.files["model.safetensors"] = b"new"
    hub.resolve("org/model")
    assert {name for name in hub.fetched if name.startswith("model")} == {"model.safetensors"}


def test_a_cache_without_the_licence_works_offline(hub, tmp_path):
    hub.files["LICENSE"] = b"terms"
    hub.resolve("org/model")
    next(tmp_path.glob("home/hub/*/snapshots/*/LICENSE")).unlink()
    assert hub.resolve("org/model", HF_HUB_OFFLINE="1") == COMMITS["main"]


def test_a_cache_with_no_listing_of_its_files_works_offline(hub, tmp_path):
    hub.resolve("org/model")
    shutil.rmtree(tmp_path / "home/hub/models--org--model/trees")  # older clients and hf_hub_download write none
    assert hub.resolve("org/model", HF_HUB_OFFLINE="1") == COMMITS["main"]


def test_an_unsupported_model_is_refused_before_its_weights_come(hub):
    assert "'bert', is not supported" in hub.resolve("org/bert")
    assert hub.fetched == {"config.json"}


def test_other_tools_files_are_downloaded_only_if_they_can_be_read(hub):
    files, settings = hub.files, {"bits": 4, "group_size": 128}
    for name in [name for name in files if name.startswith(("model", "pytorch"))]:
        del files[name]
    files["gptq_model-4bit-128g.safetensors"], files["gptq_model-4bit-128g.bin"] = b"new", b"old"
    files["quantize_config.json"] = json.dumps(settings | {"checkpoint_format": "marlin"}).encode()
    assert "checkpoint_format to 'marlin'" in hub.resolve("org/marlin")
    files["quantize_config.json"] = json.dumps(settings).encode()
    assert hub.resolve("org/model", config_only=True) == COMMITS["main"]
    assert hub.fetched == {"config.json", "quantize_config.json"}
    hub.resolve("org/model")
    assert hub.fetched - set(hub.wanted) == {"quantize_config.json", "gptq_model-4bit-128g.safetensors"}


def test_refusals_are_explained(hub):
    assert re.search("gated model, and no Hugging Face token is set.*HF_TOKEN", hub.resolve("org/gated"))
    assert "your token has no access" in hub.resolve("org/gated", HF_TOKEN="hf_test")
    assert re.search("Check the spelling.*needs a token", hub.resolve("org/absent"))
    assert "no revision 'v9'" in hub.resolve("org/model", "v9")
    del hub.files[next(name for name in hub.files if name.startswith("model-00002"))]
    assert "lacks a file that its index of weights lists" in hub.resolve("org/model")


def test_a_path_is_never_taken_for_a_hub_id(tiny):
    with pytest.raises(NybbleError, match="no folder"):
        resolve_model(tiny / "absent")
    with pytest.raises(NybbleError, match="is a file"):
        resolve_model(tiny / "config.json")
    with pytest.raises(NybbleError, match="--revision applies to Hub models"):
        resolve_model(tiny, "main")


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_link_to_a_missing_file_does_not_pass_for_no_file(tiny_copy, name):
    (tiny_copy / name).unlink()
    (tiny_copy / name).symlink_to("../../blobs/gone")
    with pytest.raises(NybbleError, match=f"{name} is a link to ../../blobs/gone"):
        resolve_model(tiny_copy)
    assert resolve_model(tiny_copy, config_only=True).path == tiny_copy


def test_a_published_checkpoint_comes_back_whole_and_a_lost_blob_is_noticed(hub, packed_copy, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in packed_copy.iterdir()}
    assert hub.resolve("org/model") == COMMITS["main"]
    (snapshot,) = (tmp_path / "home").glob("hub/*/snapshots/*")
    check_files(snapshot, read_manifest(snapshot))

    (snapshot / "generation_config.json").resolve().unlink()
    shutil.rmtree(snapshot.parent.parent / "trees")  # transformers keeps no listing
    assert "not in the cache in full" in hub.resolve("org/model", HF_HUB_OFFLINE="1")
    assert hub.resolve("org/model") == COMMITS["main"]
    check_files(snapshot, read_manifest(snapshot))
