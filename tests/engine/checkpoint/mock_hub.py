"""A Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "Acme/Tiny-Model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        # With a token the repository is gated: it is listed to all, but its files are not served.
        self.token = None
        self.requests = []
        self.files_asked = set()
        # By a part of a path: the statuses that its next GETs are answered with.
        self.refusals = {}
        # Called after each reply.
        self.on_request = lambda: None

    def publish(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() for name, text in files.items()}
        self.branches[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        for part, statuses in hub.refusals.items():
            if part in self.path and self.command == "GET" and statuses:
                return self.reply(statuses.pop(0), {})
        _, found, rest = unquote(urlsplit(self.path).path).partition(f"/{REPO}/")
        if not found:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        action, revision, *name = rest.split("/", 2)
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "resolve":
            return self.send_file(commit, name[0], files[name[0]])
        if action == "tree":
            document = [
                {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
                for path, data in files.items()
            ]
        else:
            document = {"id": REPO, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return self.reply(200, {}, json.dumps(document).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, data):
        hub = self.server
        hub.files_asked.add(name)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}, data)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        self.server.on_request()

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
