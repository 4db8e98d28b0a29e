"""Storage servers on loopback, which can be slow and unreliable and count what they send."""

import base64
import hashlib
import http.client
import json
import logging
import random
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

BUCKET = "bucket"
# So that no client looks for credentials, or reports its use, anywhere else.
ISOLATED = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "FSSPEC_GS_TOKEN": "anon",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "no_proxy": "127.0.0.1",
}


class Server(ThreadingHTTPServer):
    """`answer(method, url, headers)` gives a status, headers and a body."""

    request_queue_size = 256

    def __init__(self, answer, latency=0.0, failures=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.latency, self.failures = answer, latency, failures
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.rng = threading.Lock(), random.Random(0)
        self.reset()

    def reset(self):
        self.sent = self.shard_requests = self.at_once = self.most_at_once = 0
        self.failed = []

    def handle_error(self, *_):
        """Clients hang up on answers that they don't want."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            fails = server.rng.random() < server.failures
            failure = ("503", "drop", "cut")[len(server.failed) % 3] if fails else None
            server.failed += [failure] * fails
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        time.sleep(server.latency)
        busy = 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        answer = busy if failure == "503" else server.answer(self.command, self.path, self.headers)
        status, headers, body = answer
        part = b"" if self.command == "HEAD" or failure == "drop" else body
        part = part[: len(part) // 2] if failure == "cut" else part
        with server.lock:
            server.at_once -= 1
            server.sent += len(part)
            server.shard_requests += self.command == "GET" and ".tar" in self.path
        if failure != "drop":
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(part)
        if failure in ("drop", "cut"):
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_PUT = do_GET


def _file(path, headers, ranges=True):
    if not path.is_file():
        return 404, {}, b""
    about = {"ETag": f'"{path.stat().st_mtime_ns}"', "Content-Type": "application/octet-stream"}
    if headers.get("If-Match", about["ETag"]) != about["ETag"]:
        return 412, {}, b""
    if not (ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")))):
        return 200, about, path.read_bytes()
    with path.open("rb") as file:
        start = file.seek(int(asked[1]))
        body = file.read(int(asked[2]) + 1 - start)
    span = f"bytes {start}-{start + len(body) - 1}/{path.stat().st_size}"
    return 206, about | {"Content-Range": span}, body


def _json(content):
    return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()


def web(folder, ranges=True, listings=True, secret=None):
    """With a `secret`, it asks for the password of `user`, or for ?token=."""

    def answer(_, url, headers):
        password = f"Basic {base64.b64encode(f'user:{secret}'.encode()).decode()}"
        tokens = parse_qs(urlsplit(url).query).get("token")
        if secret and headers.get("Authorization") != password and tokens != [secret]:
            return 403, {}, b""
        path = folder / unquote(urlsplit(url).path).lstrip("/")
        if listings and path.is_dir():
            names = [quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
            page = "".join(f'<a href="{name}">x</a>' for name in ["../", "?C=N;O=D", *names])
            return 200, {"Content-Type": "text/html"}, page.encode()
        return _file(path, headers, ranges)

    return answer


@contextmanager
def s3(folder):
    """moto, with the folder's files in its bucket."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    host, port = moto.get_host_and_port()

    def answer(method, url, headers, body=None):
        if body:
            return client.put_object(Bucket=BUCKET, Key=url.rpartition("/")[2], Body=body)
        connection = http.client.HTTPConnection(host, port)
        connection.request(method, url, headers=dict(headers))
        with connection.getresponse() as response:
            kept = {k: v for k, v in response.getheaders() if k not in ("Connection", "Date")}
            return response.status, kept, response.read()

    try:
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{host}:{port}", **keys)
        client.create_bucket(Bucket=BUCKET)
        for path in filter(Path.is_file, folder.rglob("*")):
            client.put_object(
                Bucket=BUCKET, Key=str(path.relative_to(folder)), Body=path.read_bytes()
            )
        yield answer
    finally:
        moto.stop()


def google_storage(folder):
    """The part of Google's JSON API that reading takes."""

    def about(path):
        name, status = str(path.relative_to(folder)), path.stat()
        generation = str(status.st_mtime_ns)
        return {"name": name, "bucket": BUCKET, "size": status.st_size, "generation": generation}

    def answer(_, url, headers):
        parts = urlsplit(url)
        query, name = parse_qs(parts.query), unquote(parts.path.partition("/o")[2]).strip("/")
        if query.get("generation") and query["generation"] != [about(folder / name)["generation"]]:
            return 404, {}, b"{}"
        if query.get("alt") == ["media"]:
            return _file(folder / name, headers)
        if name:
            return _json(about(folder / name)) if (folder / name).is_file() else (404, {}, b"{}")
        entries = list((folder / query.get("prefix", [""])[0]).glob("*"))
        folders = [f"{path.relative_to(folder)}/" for path in entries if path.is_dir()]
        items = [about(path) for path in entries if path.is_file()]
        return _json({"kind": "storage#objects", "items": items, "prefixes": folders})

    return answer


def hub(folder):
    """The part of the Hugging Face Hub that reading the data set org/name takes."""

    def about(path):
        kind, oid = "directory" if path.is_dir() else "file", hashlib.sha1(bytes(path)).hexdigest()
        return {
            "type": kind,
            "path": str(path.relative_to(folder)),
            "size": path.stat().st_size,
            "oid": oid,
        }

    def answer(_, url, headers):
        path = unquote(urlsplit(url).path)
        if "/resolve/main/" in path:
            return _file(folder / path.partition("/resolve/main/")[2], headers)
        if "/tree/main" in path:
            return _json(
                [about(p) for p in (folder / path.partition("/tree/main")[2].strip("/")).glob("*")]
            )
        return _json({"id": "org/name"}) if "/api/datasets/org/name" in path else (404, {}, b"{}")

    return answer
