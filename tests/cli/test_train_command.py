"""Training as users start it, and what they see and find afterwards."""

import http.server
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading

import plain
import pytest
from ranks import ROOT, TORCHRUN, Ranks, _command, run, start, train
from tiny import book_rows, flags, metadata_of, metrics_of, write_rows

from finetune import load_recipe

# The arguments of the BookClaim run, as they were given to ProLong's code.
REFERENCE = [
    "--model_family", "llama", "--apply_instruct_masks", "--token_scaled_loss", "--seq_parallel_size", "8",
    "--report_to", "wandb", "--do_train", "--model_name_or_path", "MODEL", "--config_name", "MODEL",
    "--tokenizer_name", "MODEL", "--run_name", "_llama-3.1-8b-instruct_bsz-16_lr-1e-6_epochs-1_",
    "--output_dir", "OUTPUT", "--config_overrides_json", "", "--gradient_accumulation_steps", "2",
    "--per_device_train_batch_size", "1", "--bf16", "--learning_rate", "1e-6", "--min_lr_ratio", "0.1",
    "--lr_scheduler_type", "cosine", "--max_grad_norm", "1.0", "--adam_beta1", "0.9", "--adam_beta2", "0.95",
    "--weight_decay", "0.1", "--warmup_ratio", "0.05", "--optim", "adamw_torch", "--logging_steps", "1",
    "--log_level", "info", "--save_steps", "200", "--dataloader_num_workers", "1", "--disable_tqdm", "true",
    "--use_fast_tokenizer", "false", "--remove_unused_columns", "false", "--ddp_find_unused_parameters", "false",
    "--fsdp", "auto_wrap offload", "--gradient_checkpointing", "--tokenized_mds_train", "SHARDS",
    "--cuda_empty_cache", "--num_train_epochs", "1",
]  # fmt: skip
METRICS = {
    "step", "epoch", "loss", "grad_norm", "learning_rate", "target_tokens", "tokens", "computed_tokens", "step_seconds",
    "tokens_per_second", "mfu", "peak_memory_bytes",
}  # fmt: skip
SNAPSHOT = {
    "os", "python", "startedAt", "heartbeatAt", "state", "docker", "cuda", "args", "program", "codePathLocal",
    "codePath", "root", "git", "email", "host", "username", "executable", "cpu_count", "cpu_count_logical", "cpu_freq",
    "cpu_freq_per_core", "disk", "memory", "gpu", "gpu_count", "gpu_devices", "nodes", "driver", "nccl", "packages",
    "scheduler", "layout", "data_fingerprint",
}  # fmt: skip


def test_the_reference_arguments_on_8_ranks(model_dir, shards_dir, tmp_path):
    places = {"MODEL": model_dir, "SHARDS": shards_dir, "OUTPUT": tmp_path}
    ranks = Ranks(8, _command, ["train", *(str(places.get(word, word)) for word in REFERENCE)]).wait()
    assert "2 rows per step" in ranks.output(0) and "wandb sync" in ranks.output(0)
    assert "".join(ranks.output(rank) for rank in range(1, 8)) == ""
    lines = metrics_of(tmp_path, None)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6] and all(line.keys() == METRICS for line in lines)
    assert len(list(tmp_path.glob("logs/rank-*.log"))) == 8 and len(list(tmp_path.glob("wandb/offline-run-*"))) == 1
    assert type(plain.stock_model(tmp_path)).__name__ == "LlamaForCausalLM"

    resolved, shipped = load_recipe(tmp_path / "recipe.yaml").model_dump(), load_recipe("bookclaim.yaml").model_dump()
    named = {
        "model_name_or_path",
        "config_name",
        "tokenizer_name",
        "tokenized_mds_train",
        "output_dir",
        "run_name",
        "model_family",
    }
    assert {key for key in shipped if shipped[key] != resolved[key]} == named | {"save_total_limit"}


def test_torchrun_with_the_shipped_recipe_records_no_secret(model_dir, shards_dir, tmp_path):
    for words in (
        "init -q",
        "remote add origin https://me:hunter2secret@example.org/r.git",
        "config user.email me@example.org",
    ):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
    (tmp_path / "finetune.py").write_text(
        (ROOT / "finetune.py").read_text().replace("import sys\n", "import sys\n\nsys.path.pop(0)\n")
    )
    own = {
        "model_name_or_path": model_dir,
        "tokenized_mds_train": shards_dir,
        "output_dir": "out",
        "run_name": "a-swordfish99",
    }
    env = os.environ | {"SOME_API_KEY": "swordfish99", "SLURM_JOB_ID": "77"}
    output = run(
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node=2",
        "finetune.py",
        "--recipe",
        "bookclaim.yaml",
        *flags(own),
        cwd=tmp_path,
        env=env,
    )
    assert "needs more ranks" in output and "Warning" not in output
    snapshot = metadata_of(tmp_path / "out")
    assert snapshot.keys() >= SNAPSHOT and snapshot["state"] == "finished" and 1 < snapshot["memory"]["total"] < 1e5
    assert (snapshot["git"]["remote"], snapshot["codePath"], snapshot["email"]) == (
        "https://example.org/r.git",
        "finetune.py",
        "me@example.org",
    )
    assert snapshot["scheduler"] == {"name": "slurm", "job_id": "77"}
    everything = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"hunter2secret" not in everything and b"swordfish99" not in everything


def test_without_model_or_data_it_says_how_to_get_both(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = *TORCHRUN, "--standalone", "--nproc-per-node=2", ROOT / "finetune.py", "--recipe", "bookclaim.yaml"
    output = run(*command, cwd=tmp_path, env=env, status=1)
    assert output.count("request access") == output.count("finetune pack") == 1 and "finetune/training" not in output


def test_a_layout_that_does_not_divide(settings):
    assert "Sizes that do: 1, 3" in start(settings | {"seq_parallel_size": 2}, 3).refusal()


def test_the_snapshot_without_git_and_with_nvml(monkeypatch, tmp_path):
    import pynvml

    from finetune.run.snapshot import take_snapshot

    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sys.argv", ["train.py", "--hub_token", "abc", "--api-key=def", "--per_device_max_tokens", "9"])
    answers = {
        "nvmlInit": None, "nvmlShutdown": None, "nvmlDeviceGetCount": 2, "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetName": "NVIDIA A100-SXM4-80GB",
        "nvmlDeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(total=80 * 2**30),
        "nvmlSystemGetDriverVersion": "580.1", "nvmlSystemGetCudaDriverVersion": 12040,
    }  # fmt: skip
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    found = take_snapshot()
    assert (found["git"], found["root"], found["cuda"], found["gpu_count"]) == (None, None, "12.4", 2)
    assert found["gpu_devices"][0] == {"name": "NVIDIA A100-SXM4-80GB", "memory_total": 85899345920}
    assert found["args"] == ["--hub_token", "<hidden>", "--api-key=<hidden>", "--per_device_max_tokens", "9"]


def test_a_missing_integration_is_refused_at_once(cli, settings):
    assert "report_to cannot use 'wand'" in cli("train", *flags(settings), "--report_to", "wand", status=2)


@pytest.mark.parametrize("server", ["no login", "closed", "refusing"])
def test_wandb_goes_offline_by_itself(settings, tmp_path, server):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

    listener = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = listener.server_port if server == "refusing" else closed.getsockname()[1]
        key = "" if server == "no login" else "0" * 40
        env = {
            "WANDB_MODE": "online",
            "WANDB_API_KEY": key,
            "WANDB_BASE_URL": f"http://127.0.0.1:{port}",
            "NETRC": tmp_path / "none",
        }
        output = train(settings | {"report_to": "wandb"}, env=env).output()
    listener.shutdown()
    reason = {"no login": "no login", "closed": "could not start online", "refusing": "could not start online .*401"}
    assert re.search(reason[server], output) and f"wandb sync {settings['output_dir']}/wandb/offline-run-" in output


@pytest.mark.parametrize("choice", ["offline", "disabled", "login --host"])
def test_the_users_wandb_settings_win(settings, tmp_path, monkeypatch, choice):
    asked = []

    class Recording(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(401)

        do_POST = do_HEAD

    listener = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recording)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    host, wandb = f"127.0.0.1:{listener.server_port}", [sys.executable, "-m", "wandb"]
    (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password {'0' * 40}\n")
    (tmp_path / "settings").write_text(f"[default]\nbase_url = http://{host}\n")  # as `wandb login --host` leaves it
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if choice != "login --host":
        run(*wandb, choice)
    output = train(settings | {"report_to": "wandb", "output_dir": tmp_path / "a run"}).output()
    assert bool(asked) == (choice == "login --host")
    assert bool(list(tmp_path.glob("a run/wandb/offline-run-*"))) == (choice != "disabled")
    if choice == "offline":
        printed = shlex.split(output.partition("later with: ")[2].splitlines()[0])
        assert "offline-run-" in run(*wandb, *printed[1:], "--dry-run")
    listener.shutdown()


def test_validation_is_exact_on_any_layout(settings, tmp_path, model_dir):
    sets = {"short": book_rows(2, 2, 30, seed=1), "long": book_rows(3, 3, seed=2)}
    paths = [str(write_rows(tmp_path / name, rows)) for name, rows in sets.items()]
    for ranks, sequence in ((1, 1), (4, 2)):
        folder = tmp_path / f"run-{ranks}"
        changes = {
            "tokenized_mds_validation": paths,
            "seq_parallel_size": sequence,
            "fsdp": "full_shard",
            "eval_steps": 2,
        }
        train(settings | changes | {"output_dir": folder}, ranks)
        lines = [line for line in metrics_of(folder, None) if "eval_loss" in line]
        assert [line["step"] for line in lines] == [2, 3] and "loss" not in lines[0]
        model = plain.stock_model(folder)
        sums = {name: plain.row_loss(model, [d for row in rows for d in row]) for name, rows in sets.items()}
        for name, (total, count) in sums.items():
            assert lines[-1][f"eval_{name}_loss"] == pytest.approx(total.item() / count, rel=1e-5)
        assert lines[-1]["eval_loss"] == pytest.approx(
            sum(t.item() for t, _ in sums.values()) / sum(c for _, c in sums.values()), rel=1e-5
        )


def test_only_evaluating(cli, settings, shards_dir):
    output = cli(
        "train", *flags(settings), "--do_train", "false", "--tokenized_mds_validation", shards_dir, "--max_eval_rows", 2
    )
    assert "eval_loss" in output and not os.listdir(settings["output_dir"])


def test_caches_follow_cache_dir_and_leave_the_data_alone(cli, settings, tmp_path):
    data = write_rows(tmp_path / "data", book_rows())
    before = sorted(os.listdir(data))
    cli(
        "train",
        *flags(
            settings
            | {"tokenized_mds_train": data, "cache_dir": tmp_path / "cache", "prefix_group_size": 4, "logging_steps": 2}
        ),
    )
    assert len(list(tmp_path.glob("cache/index/*.npz"))) == 1 and sorted(os.listdir(data)) == before
    lines = metrics_of(settings["output_dir"], None)
    assert [(line["step"], line["tokens"] - line["computed_tokens"]) for line in lines] == [(2, 450), (3, 450)]
    json.loads(cli("inspect", data, "--json"))
    assert os.listdir(f"{os.environ['HF_HOME']}/long-finetune/index")
