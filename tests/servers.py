"""Servers on loopback: files over HTTP with injected faults, and as much of the Hub as its clients use."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=(), cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            body = body[: len(body) // 2] if cut else body
            self.server.sent.append(len(body))
            self.wfile.write(body)
        self.close_connection = cut

    def reply_file(self, size, read, headers, cut=False):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.ranges else None
        if asked is None:
            return self.reply(
                200, read(0, size) if self.command != "HEAD" else b"", headers | {"Content-Length": size}, cut
            )
        start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
        if start >= size:
            return self.reply(416, b"", headers | {"Content-Range": f"bytes */{size}"})
        return self.reply(206, read(start, stop), headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, cut)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.sent, self.ranges = f"http://127.0.0.1:{self.server_port}", [], True

    def handle_error(self, *args):
        """Clients hang up when they have read enough."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()


class _Files(Handler):
    def do_GET(self):
        time.sleep(self.server.latency)
        path, fault = self.server.folder / unquote(urlsplit(self.path).path[1:]), next(self.server.faults, None)
        if isinstance(fault, int) or not path.is_file():
            return self.reply(fault if isinstance(fault, int) else 404)

        def read(start, stop):
            with path.open("rb") as file:
                file.seek(start)
                return file.read(stop - start)

        status = path.stat()
        return self.reply_file(status.st_size, read, {"ETag": f'"{status.st_mtime_ns}"'}, fault == "drop")

    do_HEAD = do_GET


class FileServer(Server):
    """Each request takes the next of `faults`: a status to answer with, "drop" to hang up halfway, or None."""

    def __init__(self, folder, latency=0):
        super().__init__(_Files)
        self.folder, self.latency, self.faults = Path(folder), latency, iter(())


class _Hub(Handler):
    def missing(self, code):
        self.reply(404, {"error": code}, {"X-Error-Code": code})

    def handle_request(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'user'}/{asked['name']}"
            status, private = (
                409 if name in hub.repos else 200,
                asked.get("visibility") == "private" or asked.get("private"),
            )
            hub.repos.setdefault(
                name, {"private": bool(private), "refs": {"main": "0" * 40}, "commits": {"0" * 40: {}}}
            )
            return self.reply(status, {"url": f"{hub.url}/datasets/{name}"})
        if url.path == "/api/validate-yaml":
            return self.reply(200, {})
        if url.path.startswith("/lfs/"):
            hub.blobs[url.path[5:]] = body
            return self.reply(200)
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", url.path
        )
        repo = route and hub.repos.get(route[1])
        if not repo or (repo["private"] and self.headers.get("Authorization") != f"Bearer {hub.TOKEN}"):
            return self.missing("RepoNotFound")
        verb, revision, path = (
            (route[2] or "revision").replace("-", "_"),
            unquote(route[3] or "main"),
            unquote(route[4] or ""),
        )
        self.name, self.repo, self.revision, self.query, self.body = route[1], repo, revision, parse_qs(url.query), body
        self.sha = repo["refs"].get(revision, revision)
        if verb not in ("info", "branch") and self.sha not in repo["commits"]:
            return self.missing("RevisionNotFound")
        return getattr(self, f"on_{verb}")(repo["commits"].get(self.sha), path)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def on_revision(self, files, path):
        siblings = [{"rfilename": name} for name in files]
        self.reply(200, {"id": self.name, "sha": self.sha, "private": self.repo["private"], "siblings": siblings})

    def on_refs(self, files, path):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in self.repo["refs"].items()
        ]
        self.reply(200, {"branches": branches, "tags": [], "converts": []})

    def on_branch(self, files, path):
        status = 409 if self.revision in self.repo["refs"] else 200
        self.repo["refs"].setdefault(self.revision, self.repo["refs"]["main"])
        self.reply(status, {})

    def entries(self, files):
        folders = {str(parent) for name in files for parent in Path(name).parents} - {"."}
        listed = [{"type": "directory", "path": name, "oid": "0", "size": 0} for name in sorted(folders)]
        return listed + [
            {"type": "file", "path": n, "oid": hashlib.sha1(d).hexdigest(), "size": len(d)} for n, d in files.items()
        ]

    def on_tree(self, files, path):
        prefix, deep = path + "/" * bool(path), self.query.get("recursive") in (["True"], ["true"])
        inside = [
            e
            for e in self.entries(files)
            if e["path"].startswith(prefix) and (deep or "/" not in e["path"][len(prefix) :])
        ]
        self.reply(200, inside) if inside or not path else self.missing("EntryNotFound")

    def on_paths_info(self, files, path):
        self.reply(
            200, [entry for entry in self.entries(files) if entry["path"] in parse_qs(self.body.decode())["paths"]]
        )

    def on_resolve(self, files, path):
        if path not in files:
            return self.missing("EntryNotFound")
        headers = {"X-Repo-Commit": self.sha, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        return self.reply_file(len(files[path]), lambda start, stop: files[path][start:stop], headers)

    def on_preupload(self, files, path):
        modes = {
            file["path"]: "regular" if file["path"].endswith(".md") else "lfs"
            for file in json.loads(self.body)["files"]
        }
        self.reply(
            200, {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}
        )

    def on_info(self, files, path):
        objects = json.loads(self.body)["objects"]
        self.reply(
            200,
            {"objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{o['oid']}"}}} for o in objects]},
        )

    def on_commit(self, files, path):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (None, self.sha):
                return self.reply(412, {"error": "stale parent"})
            if key in ("file", "lfsFile"):
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else self.server.blobs[value["oid"]]
                )
            elif key == "deletedFile":
                del files[value["path"]]
        sha = hashlib.sha1(self.sha.encode() + self.body).hexdigest()
        self.repo["commits"][sha], self.repo["refs"][self.revision] = files, sha
        return self.reply(200, {"commitUrl": f"{self.server.url}/datasets/{self.name}/commit/{sha}", "commitOid": sha})


class HubServer(Server):
    TOKEN = "hf_secret_for_tests"

    def __init__(self):
        super().__init__(_Hub)
        self.repos, self.blobs = {}, {}
