"""A server on loopback with as much of S3's and Google Cloud Storage's protocols as is used.

It keeps the objects of one bucket in a dict, and every state that the dict has been in.
"""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
WHEN = "2020-01-01T00:00:00.000Z"


class Emulator(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects = {}  # from a key to its version and its bytes
        self.states, self.downloads = [], []
        self.refuses = lambda method, key: False
        self.versions, self.lock = itertools.count(1), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        """What sends each client here, and keeps it from looking for credentials."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
        }

    def put(self, key, data):
        """None deletes the object."""
        self.objects = {k: v for k, v in self.objects.items() if k != key}
        if data is not None:
            self.objects[key] = next(self.versions), data
        self.states.append(self.objects)

    def listing(self, prefix, delimiter):
        keys = sorted(key for key in self.objects if key.startswith(prefix))
        nested = [key for key in keys if delimiter and delimiter in key[len(prefix) :]]
        folders = {key[: key.index(delimiter, len(prefix)) + 1] for key in nested}
        return [key for key in keys if key not in nested], sorted(folders)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle_any(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        google = re.fullmatch(r".*/storage/v1/b/([^/]+)(?:/o/?(.*))?", url.path)
        bucket, key = google.groups("") if google else url.path[1:].partition("/")[::2]
        key = query.get("name", unquote(key))
        with self.server.lock:
            if self.server.refuses(self.command, key):
                status, data, headers = 403, b"", {}
            elif bucket != BUCKET:
                status, data, headers = 404, b"", {}
            else:
                status, data, headers = (self.google if google else self.s3)(key, query, body)
        if status >= 400 and google:
            data = json.dumps({"error": {"code": status, "message": "refused"}}).encode()
        elif status >= 400:
            code = {403: "AccessDenied", 404: "NoSuchKey"}.get(status, "PreconditionFailed")
            data = f"<Error><Code>{code}</Code><Message>refused</Message></Error>".encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def log_message(self, *args):
        pass

    def download(self, key, headers):
        data = self.server.objects[key][1]
        self.server.downloads += [key] * (self.command == "GET")
        if not (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start, stop = int(part[1]), min(int(part[2] or len(data)) + 1, len(data))
        span = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        return 206, data[start:stop], headers | span

    def s3(self, key, query, body):
        server, asked = self.server, self.headers
        if not key:
            keys, folders = server.listing(query.get("prefix", ""), query.get("delimiter"))
            items = [
                f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders
            ]
            items += [
                f"<Contents><Key>{escape(k)}</Key><Size>{len(server.objects[k][1])}</Size></Contents>"
                for k in keys
            ]
            count = f"<KeyCount>{len(items)}</KeyCount><IsTruncated>false</IsTruncated>"
            return 200, f"<ListBucketResult>{count}{''.join(items)}</ListBucketResult>".encode(), {}
        tag = f'"{server.objects[key][0]}"' if key in server.objects else None
        if tag is None and self.command in ("GET", "HEAD"):
            return 404, b"", {}
        if asked.get("If-Match", tag) != tag or (tag and asked.get("If-None-Match") == "*"):
            return 412, b"", {}
        if self.command in ("GET", "HEAD"):
            return self.download(key, {"ETag": tag})
        server.put(key, body if self.command == "PUT" else None)
        return (
            (200, b"", {"ETag": f'"{server.objects[key][0]}"'})
            if key in server.objects
            else (204, b"", {})
        )

    def google(self, key, query, body):
        server = self.server

        def described(key):
            version, data = server.objects[key]
            facts = {"name": key, "bucket": BUCKET, "size": str(len(data)), "updated": WHEN}
            return facts | {"generation": str(version), "metageneration": "1", "timeCreated": WHEN}

        def answer(value):
            return 200, json.dumps(value).encode(), {"Content-Type": "application/json"}

        if query.get("uploadType") == "resumable":
            name = quote(json.loads(body)["name"])
            return (
                200,
                b"",
                {"Location": f"{server.url}/upload/storage/v1/b/{BUCKET}/o?name={name}"},
            )
        if query.get("uploadType") == "multipart":
            _, head, data, _ = body.split(b"--==0==")
            key = json.loads(head.partition(b"\n\n")[2])["name"]
            body = data.partition(b"\n\n")[2][:-1]
        if not key:
            keys, folders = server.listing(query.get("prefix", ""), query.get("delimiter"))
            return answer(
                {"kind": "storage#objects", "items": [*map(described, keys)], "prefixes": folders}
            )
        version = server.objects.get(key, [0])[0]
        if not version and self.command != "POST":
            return 404, b"", {}
        if int(query.get("ifGenerationMatch", version)) != version:
            return 412, b"", {}
        if self.command != "GET":
            server.put(key, body if self.command == "POST" else None)
        if query.get("alt") == "media":
            return self.download(key, {"x-goog-generation": version})
        return answer(described(key)) if key in server.objects else (204, b"", {})
