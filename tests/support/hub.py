"""A Hugging Face hub on loopback, whose branches can move and whose answers can fail."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if status := hub.on_request(f"{self.command} {path}"):
            return self.reply(status)
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        name = f"{owner}/{model}"
        route, revision, *parts = rest or ("revision", "main")
        commit = hub.branches.get((name, revision), revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, x_error_code="RevisionNotFound")
        if route == "revision":
            siblings = [{"rfilename": file} for file in files]
            return self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if route == "tree":
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": _digest(data)}
                for file, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if (data := files.get("/".join(parts))) is None:
            return self.reply(404, x_error_code="EntryNotFound", x_repo_commit=commit)
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            hub.ranges.append(("/".join(parts), first, last))
            return self.reply(206, data[first : last + 1])
        self.reply(200, data, etag=_digest(data), x_repo_commit=commit)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """`on_request` sees each method and path first, and may return a status to fail with."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches, self.commits, self.on_request = {}, {}, lambda request: None
        self.ranges = []  # the file, first byte and last byte of each request for a part
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, name, files, branch="main"):
        """Point `branch` at a new commit of `files`, which maps paths to bytes."""
        commit = _digest(repr((name, branch, len(self.commits))).encode())
        self.commits[commit] = files
        self.branches[name, branch] = commit
        return commit

    def stand_in(self, monkeypatch, cache):
        """Have this process ask no other hub, and keep its files in `cache`."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
        # transformers keeps a client, with the endpoint that was set when it was first used.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr("time.sleep", lambda seconds: None)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
