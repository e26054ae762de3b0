"""A stand-in for the Hugging Face Hub on loopback, from its documented API and its client's calls.

It has repositories, branches, commits, paginated listings, Git LFS, and redirects to signed URLs on
a second port. It does not speak Xet.
"""

import base64
import contextlib
import fnmatch
import hashlib
import json
import re
import secrets
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_token_of_the_stand_in"
_REPO = r"datasets/(?P<repo>[^/]+/[^/]+?)"
_ROUTES = {
    "create": r"POST /api/repos/create",
    "validate_yaml": r"POST /api/validate-yaml",
    "info": rf"GET /api/{_REPO}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"GET /api/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?",
    "paths_info": rf"POST /api/{_REPO}/paths-info/(?P<revision>[^/]+)",
    "preupload": rf"POST /api/{_REPO}/preupload/(?P<revision>[^/]+)",
    "commit": rf"POST /api/{_REPO}/commit/(?P<revision>[^/]+)",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "resolve": rf"(GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
    "put": r"PUT /objects/(?P<oid>\w+)",
    "get": r"GET /objects/(?P<oid>\w+)",
}
_WRITES = {"create", "preupload", "commit", "batch"}
_PAGE = 7


class Refusal(Exception):
    def __init__(self, status, code="", **headers):
        self.reply = status, {"error": code or "refused"}, {"X-Error-Code": code, **headers}


class Repository:
    def __init__(self, private):
        self.private, self.commits, self.branches = private, {}, {}
        self.add({".gitattributes": b"*.arrow filter=lfs diff=lfs merge=lfs -text\n"})

    def add(self, changes, branch="main"):
        """Commit files by path. None deletes one."""
        files = self.commits.get(self.branches.get(branch), {}) | changes
        self.branches[branch] = sha = secrets.token_hex(20)
        self.commits[sha] = {path: data for path, data in files.items() if data is not None}
        return sha

    def sha(self, revision):
        sha = self.branches.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


class Hub:
    def __init__(self):
        self.repositories, self.objects, self.requests = {}, {}, Counter()
        self.signature = "first"
        #: Each sees a request's route, and may raise a Refusal in place of the reply.
        self.before = self.after = lambda route: None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def serving(self):
        servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler, False) for _ in range(2)]
        for server in servers:
            server.hub, server.request_queue_size = self, 128
            server.handle_error = lambda *request: None  # A killed client resets its connections.
            server.server_bind()
            server.server_activate()
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.endpoint, self._cdn = (f"http://127.0.0.1:{s.server_port}" for s in servers)
        try:
            yield self
        finally:
            for server in servers:
                server.shutdown()
                server.server_close()

    def answer(self, request):
        line = f"{request.command} {urlsplit(request.path).path}"
        matches = ((name, re.fullmatch(pattern, line)) for name, pattern in _ROUTES.items())
        route, match = next((found for found in matches if found[1]), (None, None))
        if route is None:
            raise Refusal(404)
        names = {key: value and unquote(value) for key, value in match.groupdict().items()}
        given = request.headers["Authorization"]
        with self._lock:
            self.requests[route] += 1
            self.before(route)
            if given and "oid" in names:
                raise Refusal(400, "a token was sent to a signed URL")
            is_owner = given == f"Bearer {TOKEN}"
            if "repo" in names:
                names["repo"] = repo = self.repositories.get(names["repo"])
                if repo is None or (repo.private and not is_owner):
                    raise Refusal(404 if is_owner else 401, "RepoNotFound")
            if route in _WRITES and not is_owner:
                raise Refusal(403 if given else 401)
            reply = getattr(self, f"_{route}")(request, **names)
            self.after(route)
        return reply if isinstance(reply, tuple) else (200, reply, {})

    def _create(self, request):
        asked = json.loads(request.body)
        name = f"{asked['organization']}/{asked['name']}"
        reply = {"url": f"{self.endpoint}/datasets/{name}"}
        if name in self.repositories:
            return 409, reply, {}
        self.repositories[name] = Repository(asked.get("visibility") == "private")
        return reply

    def _validate_yaml(self, request):
        header = re.match(r"---\n(.*?)\n---\n", json.loads(request.body)["content"], re.S)
        if header and not isinstance(yaml.safe_load(header[1]), dict):
            return 400, {"errors": [{"message": "the metadata is no mapping"}]}, {}
        return {}

    def _info(self, request, repo, revision):
        return {"id": "owner/name", "sha": repo.sha(revision)}

    def _tree(self, request, repo, revision, path):
        entries = _entries(repo.files(revision))
        if path and entries.get(path, {}).get("type") != "directory":
            raise Refusal(404, "EntryNotFound")
        inside = [e for name, e in entries.items() if name.rpartition("/")[0] == (path or "")]
        url = urlsplit(request.path)
        stop = int(parse_qs(url.query).get("cursor", [0])[0]) + _PAGE
        more = {"Link": f'<{self.endpoint}{url.path}?cursor={stop}>; rel="next"'}
        return 200, inside[stop - _PAGE : stop], more if inside[stop:] else {}

    def _paths_info(self, request, repo, revision):
        entries = _entries(repo.files(revision))
        return [entries[p] for p in parse_qs(request.body.decode())["paths"] if p in entries]

    def _preupload(self, request, repo, revision):
        ignored = repo.files(revision).get(".gitignore", b"").decode().split()
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if _is_large(path) else "regular",
                "shouldIgnore": any(fnmatch.fnmatch(path, pattern) for pattern in ignored),
            }
            for path in (file["path"] for file in json.loads(request.body)["files"])
        ]
        return {"files": files}

    def _batch(self, request, repo):
        objects = json.loads(request.body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in self.objects:
                wanted["actions"] = {"upload": {"href": self._signed(wanted["oid"])}}
        return {"transfer": "basic", "objects": objects}

    def _put(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Refusal(400, "BadDigest")
        self.objects[oid] = request.body
        return {}

    def _commit(self, request, repo, revision):
        header, *files = (json.loads(line)["value"] for line in request.body.splitlines())
        if revision not in repo.branches:
            raise Refusal(404, "RevisionNotFound")
        if header.get("parentCommit") not in (None, repo.sha(revision)):
            raise Refusal(412, "A commit has happened since")
        changes = {
            f["path"]: self.objects[f["oid"]] if "oid" in f else base64.b64decode(f["content"])
            for f in files
        }
        sha = repo.add(changes, revision)
        return {"commitOid": sha, "commitUrl": f"{self.endpoint}/datasets/owner/name/commit/{sha}"}

    def _resolve(self, request, repo, revision, path):
        if (data := repo.files(revision).get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        if not _is_large(path):
            return _ranged(request, data)
        self.objects[oid := hashlib.sha256(data).hexdigest()] = data
        return 302, b"", {"Location": self._signed(oid), "X-Linked-ETag": f'"{oid}"'}

    def _get(self, request, oid):
        if not request.path.endswith(f"={self.signature}"):
            raise Refusal(403, "the signature has expired")
        return _ranged(request, self.objects[oid])

    def _signed(self, oid):
        return f"{self._cdn}/objects/{oid}?Signature={self.signature}"


def _is_large(path):
    return path.endswith((".arrow", ".safetensors", ".gz"))


def _entries(files):
    entries = {}
    for path, data in sorted(files.items()):
        for end in re.finditer("/", path):
            folder = path[: end.start()]
            entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40}
        oid = hashlib.sha1(data).hexdigest()
        entries[path] = {"type": "file", "path": path, "oid": oid, "size": len(data)}
    return entries


def _ranged(request, data):
    if not request.headers["Range"]:
        return 200, data, {}
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    if first >= len(data):
        raise Refusal(416)
    return 206, data[first : last + 1], {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            status, body, headers = self.server.hub.answer(self)
        except Refusal as refusal:
            status, body, headers = refusal.reply
        if not isinstance(body, bytes):
            body, headers = (
                json.dumps(body).encode(),
                headers | {"Content-Type": "application/json"},
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass
