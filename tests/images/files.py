"""Image files, the parts that carry them, and a server for them on 127.0.0.1."""

import base64
import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(width=12, height=8, seed=0, channels=3):
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(levels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


class FileServer(ThreadingHTTPServer):
    """`routes` has, by path, a file or a function that answers a `_Call`. `calls` lists those."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Call)
        self.routes, self.calls = {}, []
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def url(self, path, answer):
        self.routes[path] = answer
        return f"http://127.0.0.1:{self.server_port}{path}"

    def handle_error(self, *_):
        """Tests leave in the middle of a reply."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Stall:
    """An answer that begins, and then waits for its caller to leave."""

    def __init__(self):
        self.began, self.left = threading.Event(), threading.Event()

    def __call__(self, call):
        call.send(b"\x89PNG")
        self.began.set()
        with suppress(ConnectionError):
            call.rfile.read(1)
        self.left.set()


class _Call(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self):
        self.server.calls.append(self)
        answer = self.server.routes[self.path]
        if callable(answer):
            answer(self)
        else:
            self.send(answer, Content_Length=len(answer))

    def send(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
