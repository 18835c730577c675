"""A Hugging Face Hub of our own, on loopback. It has one model."""

import contextlib
import http.server
import json
import threading
import time

COMMIT, LISTING = "a" * 40, "/api/models/lab/model"
WANTED = ["config.json", "model.safetensors"]


@contextlib.contextmanager
def hub(answers=True, delay=0.0):
    """Its address, and the paths of the model that it is asked for. A file holds its own name."""
    asked, ended = [], threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "lab/model" in self.path:
                asked.append(self.path)
            if not answers:
                ended.wait()
                return
            if self.path == LISTING:
                time.sleep(delay)
            files = [{"rfilename": name} for name in (*WANTED, "onnx/config.json", "pytorch_model.bin")]
            listing = json.dumps({"id": "lab/model", "sha": COMMIT, "siblings": files})
            body = (listing if self.path == LISTING else self.path.rpartition("/")[2]).encode()
            self.send_response(200 if self.path == LISTING or "/resolve/" in self.path else 404)
            for header in {"X-Repo-Commit": COMMIT, "ETag": body[:8].hex(), "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            ended.set()
            server.shutdown()
