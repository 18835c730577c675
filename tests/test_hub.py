"""How often the Hub is asked, against one of our own on loopback."""

import contextlib
import http.server
import json
import os
import sys
import threading

import pytest
from ranks import run

COMMIT, LISTING = "a" * 40, "/api/models/lab/model"
WANTED = ["config.json", "model.safetensors"]
FETCH = "from finetune.support.hub import fetch; "
FETCH += "print([fetch('lab/model', weights=w) for w in (False, True, False, True)][-1])"


@contextlib.contextmanager
def hub(answers=True):
    """Its address, and the paths of the model that it is asked for. A file holds its own name."""
    asked, ended = [], threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "lab/model" in self.path:
                asked.append(self.path)
            if not answers:
                ended.wait()
                return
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


def fetched(address, cache):
    own = {"HF_ENDPOINT": address, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    own["HF_HUB_DISABLE_TELEMETRY"] = "1"  # else the client first waits on a request of its own, once a day
    return run(sys.executable, "-c", FETCH, env=os.environ | own, timeout=60).strip()


@pytest.mark.parametrize("answers", [True, False], ids=["reachable", "behind a firewall that drops packets"])
def test_a_model_is_listed_once_and_then_costs_one_request_at_most(tmp_path, answers):
    snapshot = tmp_path / "models--lab--model/snapshots" / COMMIT
    with hub() as (address, asked):
        assert fetched(address, tmp_path) == str(snapshot)
    assert [path for path in asked if path.startswith("/api/")] == [LISTING]
    assert {path.name: path.read_text() for path in snapshot.iterdir()} == {name: name for name in WANTED}

    with hub(answers) as (address, asked):
        assert fetched(address, tmp_path) == str(snapshot)
    assert asked == [LISTING]
