"""The part of the Hugging Face hub's API that reading a data set uses, on loopback, for the folders below one."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@contextlib.contextmanager
def hub_server(root, token):
    """Yields its address, and the list of the files that were downloaded."""
    downloads = []

    class Hub(BaseHTTPRequestHandler):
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

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()


def describe(repository, path):
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": str(path.relative_to(repository)), "size": path.stat().st_size, "oid": "0" * 40}
