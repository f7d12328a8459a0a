"""A stand-in for the Hugging Face Hub on loopback, which the real client can download from and push to.

with MockHub() as hub:
    hub.add_repo("org/model", folder)
    subprocess.run(["nybble", "push", "packed", "me/packed"], env=os.environ | hub.environment(home))
    assert hub.repos["me/packed"].is_private
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import yaml

_REPO = r"(?P<repo_id>[^/]+/[^/]+)"


@dataclass
class Repo:
    files: dict[str, bytes]
    is_private: bool = False
    messages: list[str] = field(default_factory=list)  # of the commits that were pushed
    ignored: set[str] = field(default_factory=set)  # as by a .gitignore

    @property
    def commit(self):
        return hashlib.sha1(repr({name: _git_hash(data) for name, data in self.files.items()}).encode()).hexdigest()


class _Refusal(Exception):
    """Its arguments are the HTTP status and the Hub's error code."""


class MockHub(ThreadingHTTPServer):
    TOKEN = "hf_" + "mock" * 9  # may write to every repository
    READ_TOKEN = "hf_" + "read" * 9

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.large_files = {}  # by SHA-256
        self.requests = []  # (method, path)
        self.ranges = []  # (path, start, stop) of each part of a file that was sent. They are not among `requests`.
        self.gives_ranges = True
        self.on_upload = lambda: None  # called for each large file; if it returns a status, the upload fails

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_repo(self, repo_id, files, *, is_private=False):
        """`files` is a folder, or contents by name."""
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        self.repos[repo_id] = Repo(dict(files), is_private)
        return self.repos[repo_id]

    def environment(self, home):
        """The variables with which another process uses this Hub alone, and a cache in `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": self.TOKEN,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home, "hub")),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def use_in_this_process(self, monkeypatch, home):
        """Likewise for this one, whose client read its variables when it was imported."""
        from huggingface_hub import constants, hf_api

        for name, value in self.environment(home).items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(Path(home, "hub")),
            "HF_TOKEN_PATH": str(Path(home, "token")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # its own client keeps the first endpoint it sees


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.range = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if self.server.gives_ranges else None
        )
        if not self.range:
            self.server.requests.append((self.command, path))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        routes = {
            "/api/whoami-v2": self.whoami,
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate_card,
            f"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?": self.info,
            f"/api/models/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)": self.tree,
            f"/api/models/{_REPO}/preupload/main": self.preupload,
            f"/api/models/{_REPO}/commit/main": self.commit,
            f"/{_REPO}.git/info/lfs/objects/batch": self.batch,
            f"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.download,
            "/lfs/(?P<oid>[0-9a-f]+)": self.upload,
        }
        try:
            for pattern, route in routes.items():
                found = re.fullmatch(pattern, path)
                if found:
                    return route(**found.groupdict())
            raise _Refusal(404, "NoSuchRoute")
        except _Refusal as refusal:
            status, code = refusal.args
            # It quotes the token, as a careless proxy might.
            return self.answer({"error": f"{code} for {self.token}"}, status, {"X-Error-Code": code})

    do_HEAD = do_POST = do_PUT = do_GET

    def whoami(self):
        self.answer({"type": "user", "name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}})

    def create(self):
        self.check_may_write()
        request = json.loads(self.body)
        repo_id = f"{request['organization']}/{request['name']}"
        if repo_id in self.server.repos:
            raise _Refusal(409, "RepoExists")
        is_private = request.get("visibility") == "private" or request.get("private", False)
        self.server.add_repo(repo_id, {".gitattributes": b"*.safetensors filter=lfs\n"}, is_private=is_private)
        self.answer({"url": f"{self.server.url}/{repo_id}"})

    def validate_card(self):
        yaml.safe_load(json.loads(self.body)["content"].removeprefix("---\n").partition("\n---\n")[0])
        self.answer({"errors": [], "warnings": []})

    def info(self, repo_id, revision):
        repo = self.repo(repo_id, revision)
        siblings = [{"rfilename": name} for name in repo.files]
        self.answer({"id": repo_id, "sha": repo.commit, "private": repo.is_private, "siblings": siblings})

    def tree(self, repo_id, revision, folder):
        files = {name: data for name, data in self.repo(repo_id, revision).files.items() if name.startswith(folder)}
        if not files:
            raise _Refusal(404, "EntryNotFound")
        self.answer([{"type": "file", "path": n, "size": len(d), "oid": _git_hash(d)} for n, d in files.items()])

    def download(self, repo_id, revision, name):
        repo = self.repo(repo_id, revision)
        if name not in repo.files:
            raise _Refusal(404, "EntryNotFound")
        data = repo.files[name]
        if not self.range:
            return self.answer(data, headers={"X-Repo-Commit": repo.commit, "ETag": _git_hash(data)})
        start, stop = int(self.range[1]), min(int(self.range[2]) + 1, len(data))
        self.server.ranges.append((name, start, stop))
        return self.answer(data[start:stop], 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    def preupload(self, repo_id):
        self.check_may_write()
        ignored = self.repo(repo_id).ignored
        files = []
        for file in json.loads(self.body)["files"]:
            mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": file["path"] in ignored})
        self.answer({"files": files})

    def batch(self, repo_id):
        self.check_may_write()
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.large_files:
                each["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{each['oid']}"}}
        self.answer({"transfer": "basic", "objects": objects})

    def upload(self, oid):
        status = self.server.on_upload()
        if status or hashlib.sha256(self.body).hexdigest() != oid:
            raise _Refusal(status or 400, "UploadFailed")
        self.server.large_files[oid] = self.body
        self.answer({})

    def commit(self, repo_id):
        self.check_may_write()
        repo = self.repo(repo_id)
        header, *changes = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.commit) != repo.commit:
            raise _Refusal(412, "BranchMoved")
        files = dict(repo.files)
        for change in changes:
            file = change["value"]
            if change["key"] == "file":
                files[file["path"]] = base64.b64decode(file["content"])
            elif change["key"] == "lfsFile":
                files[file["path"]] = self.server.large_files[file["oid"]]
            elif files.pop(file["path"], None) is None:
                raise _Refusal(404, "EntryNotFound")
        repo.files = files
        repo.messages.append(header["value"]["summary"])
        self.answer({"commitOid": repo.commit, "commitUrl": f"{self.server.url}/{repo_id}/commit/{repo.commit}"})

    def repo(self, repo_id, revision=None):
        repo = self.server.repos.get(repo_id)
        is_known = self.token in (MockHub.TOKEN, MockHub.READ_TOKEN)
        if repo is None or (repo.is_private and not is_known):
            raise _Refusal(404 if is_known else 401, "RepoNotFound")
        if revision not in (None, "main", repo.commit):
            raise _Refusal(404, "RevisionNotFound")
        return repo

    def check_may_write(self):
        if self.token != MockHub.TOKEN:
            raise _Refusal(403 if self.token == MockHub.READ_TOKEN else 401, "NotAllowed")

    def answer(self, body, status=200, headers=None):
        headers = dict(headers or {})
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers["Content-Type"] = "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
