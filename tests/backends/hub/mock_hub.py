"""A model hub on loopback with one repository, `org/model`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPOSITORY = "org/model"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class MockHub(ThreadingHTTPServer):
    def __init__(self, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # branch -> file name -> bytes
        self.token = None  # if set, the repository is gated
        self.break_at = None  # a whole file of weights stops at this byte, once
        self.damaged = False  # a whole file of weights arrives as zeros
        self.busy = None  # if set, each distinct request is first answered with this status
        self.hangs_up = False  # each distinct request is first left without an answer
        self.requests = []
        self.refused = set()
        self.downloads = []  # (file name, first byte), of requests that run to the end of a file
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def fetched(self):
        return {name for name, _ in self.downloads}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append(path)
        request = (self.command, path, self.headers["Range"])
        if (hub.busy or hub.hangs_up) and request not in hub.refused:
            hub.refused.add(request)
            return None if hub.hangs_up else self._answer(hub.busy, {"Retry-After": 200})
        if path.startswith(f"/api/models/{REPOSITORY}/revision/"):
            revision, name = path.partition("/revision/")[2], None
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            revision, _, name = path.partition("/resolve/")[2].partition("/")
        else:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        branch = next((branch for branch in hub.revisions if revision in (branch, commit_of(branch))), None)
        if branch is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name is None:
            siblings = [{"rfilename": name} for name in hub.revisions[branch]]
            listing = {"id": REPOSITORY, "sha": commit_of(branch), "siblings": siblings}
            return self._answer(200, {}, json.dumps(listing).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in hub.revisions[branch]:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(branch)})
        return self._send_file(name, hub.revisions[branch][name], commit_of(branch))

    do_HEAD = do_GET

    def _send_file(self, name, data, commit):
        hub, large = self.server, name.endswith((".safetensors", ".bin", ".gguf"))
        headers = {"X-Repo-Commit": commit, "ETag": (hashlib.sha256 if large else hashlib.sha1)(data).hexdigest()}
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, stop = int(first), min(int(last or len(data)) + 1, len(data))
        body = data[start:stop]
        if self.command == "GET" and not last:
            hub.downloads.append((name, start))
            if large and hub.damaged:
                body = bytes(len(body))
            if large and hub.break_at:
                body, hub.break_at = body[: hub.break_at], None
        if start or last:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._answer(206 if start or last else 200, headers, body, stop - start)

    def _answer(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
