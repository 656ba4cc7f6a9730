"""RunPod's `/openai` gateway on 127.0.0.1: a call becomes a job, and its yields the reply."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Gateway(ThreadingHTTPServer):
    def __init__(self, worker):
        super().__init__(("127.0.0.1", 0), _Call)
        self.worker = worker
        self.url = f"http://127.0.0.1:{self.server_port}/openai"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Call(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        worker = self.server.worker
        route = self.path.removeprefix("/openai")
        job = worker.queue.submit({"openai_route": route, "openai_input": body})
        result = worker.result(job)
        if body.get("stream"):
            self._send(200, "text/event-stream", "".join(job.chunks))
        elif "error" in result:
            self._send(500, "application/json", result["error"])
        else:
            [reply] = result["output"]
            self._send(200, "application/json", json.dumps(reply))

    do_GET = do_POST

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
