"""How often the Hub is asked, against one of our own on loopback."""

import http.server
import json
import os
import sys
import threading

import pytest
from ranks import run

COMMIT = "a" * 40
FETCH = "from finetune.system.hub import fetch; "
FETCH += "print([fetch('lab/model', weights=w) for w in (False, True, False, True)][-1])"


@pytest.mark.parametrize("answers", [True, False], ids=["reachable", "behind a firewall that drops packets"])
def test_a_cached_model_costs_one_request_at_most(tmp_path, answers):
    asked, ended, home = [], threading.Event(), tmp_path / "models--lab--model"
    (snapshot := home / "snapshots" / COMMIT).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    for name in (names := ("config.json", "model.safetensors")):
        (snapshot / name).touch()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if not answers:
                ended.wait()
                return
            files = [{"rfilename": name} for name in (*names, "onnx/config.json", "pytorch_model.bin")]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "lab/model", "sha": COMMIT, "siblings": files}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        try:
            output = run(sys.executable, "-c", FETCH, env=os.environ | own | {"HF_HUB_OFFLINE": "0"}, timeout=60)
        finally:
            ended.set()
            server.shutdown()
    assert output.strip() == str(snapshot) and [path for path in asked if "lab/model" in path] == [
        "/api/models/lab/model"
    ]
