"""How often the Hub is asked, against one of our own on loopback."""

import os
import sys

import pytest
from fake_hub import COMMIT, LISTING, WANTED, hub
from ranks import run

from finetune.support.hub import PATIENCE_WITH_A_COPY

FETCH = "from finetune.support.hub import fetch; "
FETCH += "print([fetch('lab/model', weights=w) for w in (False, True, False, True)][-1])"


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


def test_a_slow_hub_is_waited_for_if_the_cache_lacks_the_weights(tmp_path):
    snapshot = tmp_path / "models--lab--model/snapshots" / COMMIT
    with hub() as (address, _):
        fetched(address, tmp_path)
    (snapshot / "model.safetensors").unlink()
    with hub(delay=PATIENCE_WITH_A_COPY + 0.5) as (address, _):
        fetched(address, tmp_path)
    assert (snapshot / "model.safetensors").exists()
