"""An OpenAI-compatible server of our own, on loopback."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(answer, models=None):
    """Yield its address. `answer(request, body)` returns a status, and a reply as JSON or as bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def _send(self, status, reply):
            with contextlib.suppress(OSError):  # The client may have left.
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def do_POST(self):
            self._send(*answer(self, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def do_GET(self):
            self._send(*(200, {"data": [{"id": name} for name in models]}) if models else (404, {}))

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def completion(text, ids=None, logprobs=None, finish_reason="stop", **more):
    """Return a status and an answer in vLLM's form."""
    listed = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs or [-0.5] * len(ids)}} if ids else {}
    return 200, {"choices": [{"text": text, "finish_reason": finish_reason, **listed}], **more}
