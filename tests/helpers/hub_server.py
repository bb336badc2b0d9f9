"""The parts of the Hugging Face hub's API that reading a data set, and reading or pushing a model, use, on loopback."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock
from urllib.parse import unquote, urlsplit

import yaml

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub_server(root, token):
    """Yields its address, and the list of the files that were downloaded."""
    downloads = []

    class Hub(Handler):
        def do_GET(self):
            asked = re.fullmatch(
                r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path)
            )
            if not asked or not (root / asked[1]).is_dir() or self.headers["Authorization"] != f"Bearer {token}":
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            repository, action, path = root / asked[1], asked[2], root / asked[1] / (asked[3] or "")
            if not path.exists() or (action == "tree" and path.is_file()):
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            if action == "resolve":
                downloads.extend([asked[3]] * (self.command == "GET"))
                content, wanted = path.read_bytes(), re.findall(r"\d+", self.headers["Range"] or "")
                part = content[int(wanted[0]) : int(wanted[1]) + 1] if wanted else content
                marks = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT}
                return self.reply(206 if wanted else 200, part, marks)
            if action == "tree":
                below = path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
                return self.reply(200, json.dumps([describe(repository, x) for x in below]).encode(), {})
            return self.reply(200, json.dumps({"id": asked[1], "sha": COMMIT}).encode(), {})

    with serving(Hub) as address:
        yield address, downloads


def describe(repository, path):
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": str(path.relative_to(repository)), "size": path.stat().st_size, "oid": "0" * 40}


class ModelHub:
    """Serves published folders. As on the real hub, safetensors are behind signed URLs on another server.

    `fault` is called with each request's kind (api, resolve or cdn) and handler, and may return a status and headers.
    """

    def __init__(self):
        self.folders, self.branches, self.etags = {}, {}, {}
        self.requests, self.sent = Counter(), Counter()  # By kind, and bytes by file.
        self.signature = "secret0"  # Changing it expires every URL.
        self.fault = lambda kind, request: None
        self.has_ranges, self.latency = True, 0
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def publish(self, name, folder, branch="main"):
        """Returns the new commit."""
        commit = f"{len(self.folders) + 1:040x}"
        self.folders[name, commit], self.branches[name, branch] = Path(folder).resolve(), commit
        for path in self.folders[name, commit].rglob("*.*"):
            with path.open("rb") as file:
                self.etags[path] = hashlib.file_digest(file, "sha256").hexdigest()
        return commit

    @property
    def weight_bytes(self):
        return sum(count for name, count in self.sent.items() if name.endswith(".safetensors"))

    def answer(self, request, is_cdn):
        url = urlsplit(request.path)
        api, name, action, revision, file = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", url.path
        ).groups()
        kind = "cdn" if is_cdn else "api" if api else "resolve"
        with self.lock:
            self.requests[kind] += 1
            fault = self.fault(kind, request)
        if fault:
            return fault[0], b"", fault[1]
        commit = self.branches.get((name, unquote(revision)), revision)
        if not (folder := self.folders.get((name, commit))):
            is_known = any(name == known for known, _ in self.folders)
            return 404, b"{}", {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}
        if api:
            files = [describe(folder, path) for path in (folder / unquote(file)).rglob("*.*")]
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": each["path"]} for each in files]}
            return 200, json.dumps(files if action == "tree" else info).encode(), {}
        if not (path := folder / unquote(file)).is_file():
            return 404, b"{}", {"X-Error-Code": "EntryNotFound"}
        size = path.stat().st_size
        marks = {"X-Repo-Commit": commit, "ETag": self.etags[path]}
        if is_cdn and url.query != f"Signature={self.signature}":
            return 403, b"", {}
        if not is_cdn and file.endswith(".safetensors"):
            signed = f"{self.cdn}{url.path}?Signature={self.signature}"
            return 302, b"", marks | {"Location": signed, "X-Linked-Size": size, "X-Linked-ETag": self.etags[path]}
        if request.command == "HEAD":
            return 200, b"", marks | {"Content-Length": size}
        wanted = re.findall(r"\d+", request.headers["Range"] or "") if self.has_ranges else []
        first, last = map(int, [*wanted, size - 1][:2] if wanted else (0, size - 1))
        with path.open("rb") as stored:
            stored.seek(first)
            body = stored.read(last + 1 - first)
        with self.lock:
            self.sent[file] += len(body)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self.latency)
        with self.lock:
            self.in_flight -= 1
        return 206 if wanted else 200, body, marks


def _json(content, status=200):
    return status, json.dumps(content).encode(), {"Content-Type": "application/json"}


class WritableHub(ModelHub):
    """Also takes pushes, with weights by Git LFS, and hides private repositories. Its user is `me`.

    `fault` also gets the kinds whoami-v2, create, validate-yaml, preupload, batch, lfs and commit.
    """

    WRITE, READ, NARROW = (f"hf_{letter * 34}" for letter in "WRN")  # The last is fine-grained, and may write nothing.
    ROLES = {WRITE: "write", READ: "read", NARROW: "fineGrained"}

    def __init__(self, root):
        super().__init__()
        self.root, self.private, self.blobs = Path(root).resolve(), {}, {}
        self.uploads = Counter()  # By SHA-256.
        self.ignored = set()  # As by a .gitignore.
        self.root.mkdir()

    def store(self, name, files, private=True):
        """Commits exactly these files."""
        folder = Path(mkdtemp(dir=self.root))
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        self.private[name] = private
        return self.publish(name, folder)

    def files(self, name):
        folder = self.folders[name, self.branches[name, "main"]]
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def metadata(self, name):
        card = self.files(name).get("README.md", b"").decode()
        return yaml.safe_load(card.split("---\n")[1]) if card.startswith("---\n") else None

    def answer(self, request, is_cdn):
        path = urlsplit(request.path).path
        role = self.ROLES.get((request.headers["Authorization"] or "").removeprefix("Bearer "))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git/info/lfs/objects)?(?:/(\w+).*)?", path)
        name, action = found.groups()
        if path.startswith(("/api/whoami", "/api/repos", "/api/validate", "/lfs/")):
            action = "lfs" if is_cdn else path.rpartition("/")[2]
        elif name not in self.private or (self.private[name] and not role and not is_cdn):
            return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif action in (None, "revision"):
            commit = self.branches[name, "main"]
            if action and not path.endswith(("/main", commit)):
                return super().answer(request, is_cdn)
            siblings = [{"rfilename": file} for file in self.files(name)]
            info = {"id": name, "sha": commit, "private": self.private[name], "siblings": siblings}
            return _json(info | {"cardData": self.metadata(name)})
        elif request.command in ("GET", "HEAD"):
            return super().answer(request, is_cdn)
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        self.requests[action] += 1
        if fault := self.fault(action, request):
            return fault[0], b"{}", fault[1]
        if action == "lfs":
            assert not role and path.endswith(hashlib.sha256(body).hexdigest())
            self.blobs[path.rpartition("/")[2]] = body
            self.uploads[path.rpartition("/")[2]] += 1
            return _json({})
        if not role:
            return _json({"error": "Invalid credentials in Authorization header"}, 401)
        if action == "whoami-v2":
            return _json({"type": "user", "name": "me", "orgs": [], "auth": {"accessToken": {"role": role}}})
        if role != "write":
            return _json({"error": "You don't have the rights to do that"}, 403)
        if action == "commit":
            return self.commit(name, [json.loads(line) for line in body.splitlines()])
        return getattr(self, action.replace("-", "_"))(json.loads(body))

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != "me":
            return _json({"error": "You don't have the rights to create a model under this namespace"}, 403)
        if name in self.private:
            return _json({"error": "You already created this model repo", "url": f"{self.address}/{name}"}, 409)
        self.store(name, {".gitattributes": b""}, bool(asked.get("private")) or asked.get("visibility") == "private")
        return _json({"url": f"{self.address}/{name}"})

    def validate_yaml(self, asked):
        metadata = yaml.safe_load(asked["content"].split("---\n")[1])
        bases = metadata.get("base_model", [])
        ids = [*([bases] if isinstance(bases, str) else bases), *metadata.get("datasets", [])]
        errors = [{"message": f"{x} is not a valid id"} for x in ids if not re.fullmatch(r"[\w.-]+/[\w.-]+", x)]
        return _json({"errors": errors}, 400 if errors else 200)

    def preupload(self, asked):
        def mode(path):
            is_large = path.endswith((".safetensors", ".gguf"))
            return {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": path in self.ignored}

        return _json({"files": [mode(file["path"]) for file in asked["files"]]})

    def batch(self, asked):
        def actions(oid):
            upload = {"href": f"{self.cdn}/lfs/{oid}?Signature={self.signature}"}
            return {} if oid in self.blobs else {"actions": {"upload": upload}}

        return _json({"transfer": "basic", "objects": [x | actions(x["oid"]) for x in asked["objects"]]})

    def commit(self, name, lines):
        files = self.files(name)
        for key, value in (line.values() for line in lines):
            if key == "header" and value.get("parentCommit") not in (None, self.branches[name, "main"]):
                return _json({"error": "A commit has happened since. Please refresh and try again."}, 412)
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if key == "file" else self.blobs[value["oid"]]
        commit = self.store(name, files, self.private[name])
        return _json({"commitUrl": f"{self.address}/{name}/commit/{commit}", "commitOid": commit})


@contextlib.contextmanager
def model_hub(home="home", hub=None):
    """Yields a ModelHub that this process uses, with an empty cache. Its `variables` point another process at it."""
    hub = hub or ModelHub()

    def handler(is_cdn):
        methods = ("do_GET", "do_POST", "do_PUT")
        return type("Hub", (Handler,), dict.fromkeys(methods, lambda x: x.reply(*hub.answer(x, is_cdn))))

    with serving(handler(False)) as address, serving(handler(True)) as hub.cdn:
        home, hub.address = Path(home).resolve(), address
        hub.variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        constants = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(home / "hub")}
        constants |= {"HF_HUB_DISABLE_XET": True, "HF_TOKEN_PATH": str(home / "token")}
        constants["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        shared_client = mock.patch("huggingface_hub.hf_api.api.endpoint", address)  # Behind the module's functions.
        with shared_client, mock.patch.multiple("huggingface_hub.constants", **constants):
            try:
                yield hub
            finally:
                forget_the_hub()


def forget_the_hub():
    """Leaves this process as a new one would be."""
    from maxdeck.engine.storage import hub

    hub.snapshots.clear()
    hub._hub_file.cache_clear()
