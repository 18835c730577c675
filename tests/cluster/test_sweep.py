"""`finetune sweep`, locally and through a queue."""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import yaml
from ranks import ROOT, kill_tree, run, until
from simulated import Simulated
from tiny import metadata_of

from finetune import Trainer, load_recipe
from finetune.run.folder import RunFolder
from finetune.support.files import write_json, write_text

pytestmark = pytest.mark.usefixtures("forked_commands")
GRID = {"learning_rate": [1e-5, 3e-3], "global_batch_size": [2, 4]}


def write_sweep(folder, settings, grid=GRID, **more):
    fixed = {key: value for key, value in settings.items() if key not in (*grid, "output_dir")}
    (folder / "base.yaml").write_text(yaml.safe_dump(fixed))
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump({"recipe": "base.yaml", "output_dir": str(folder / "sweep"), "grid": grid, **more})
    )
    return folder / "sweep.yaml"


@pytest.fixture(scope="module")
def swept(forked_commands, tmp_path_factory, model_dir, shards_dir):
    """A 2 x 2 sweep that was killed in its second point, and run again."""
    folder = tmp_path_factory.mktemp("sweep")
    settings = {
        "model_name_or_path": str(model_dir),
        "tokenized_mds_train": str(shards_dir),
        "tokenized_mds_validation": str(shards_dir),
    }
    command = [
        sys.executable,
        "-m",
        "finetune",
        "sweep",
        write_sweep(folder, settings | {"num_train_epochs": 10, "save_steps": 3, "eval_steps": 10}),
    ]
    first = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        until(lambda: list(folder.glob("sweep/batch-4_lr-1e-05/checkpoint-*")), 300)
    finally:
        kill_tree(first)
    done = (folder / "sweep/batch-2_lr-1e-05/metadata.json").read_text()
    return folder, done, run(*command, "--delete_checkpoints")


def test_a_killed_sweep_carries_on_and_redoes_nothing(swept):
    folder, done, output = swept
    runs = {path.name: metadata_of(path) for path in (folder / "sweep").iterdir()}
    assert len(runs) == 4 and {snapshot["state"] for snapshot in runs.values()} == {"finished"}
    assert runs["batch-2_lr-1e-05"] == json.loads(done) and runs["batch-4_lr-1e-05"]["resumed_from_step"] >= 3
    assert "batch-4_lr-1e-05: resuming" in output and not list(folder.glob("sweep/*/checkpoint-*"))


def test_report_ranks_and_keeps_names_as_text(cli, swept, tmp_path):
    sweep = shutil.copytree(swept[0] / "sweep", tmp_path / "sweep")
    name = "=1+1<img src=x onerror=alert(1)>$\\x$"
    (sweep / "batch-4_lr-1e-05").rename(sweep / name)
    write_json(sweep / "batch-2_lr-0.003/eval/a/summary.json", {"model": {"accuracy": 0.75}})
    for other, partial in {"b": {"limit": 4}, "c": {"checkpoint_step": 3}}.items():
        write_json(sweep / f"batch-2_lr-0.003/eval/{other}/summary.json", {"model": {"accuracy": 0.1}, **partial})
    output = cli("report", sweep, "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv")
    assert (
        output.splitlines()[1].split()[:4] == ["1", "batch-2_lr-0.003", "finished", "60/60"]
        and "75.0%" in output
        and "Loss by step" in output
    )
    with (tmp_path / "r.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["eval_loss"]) for row in rows] == sorted(float(row["eval_loss"]) for row in rows)
    assert (rows[-1]["run"], rows[-1]["learning_rate"]) == (f"'{name}", "1e-05")
    page = (tmp_path / "r.html").read_text()
    assert "<img" not in page and "&lt;img" in page and "<script" not in page and "Settings that differ" in page


@pytest.mark.system
def test_the_page_draws_in_a_browser(cli, swept, tmp_path):
    import matplotlib.image

    cli("report", swept[0] / "sweep", "--html", tmp_path / "r.html")
    options = "--headless --disable-gpu --disable-quic --no-first-run"
    options += " --disable-background-networking --disable-component-update --disable-sync"
    own = [
        f"--user-data-dir={tmp_path}/profile",
        f"--screenshot={tmp_path}/r.png",
        "--window-size=1200,900",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    run("chromium", *options.split(), *own, *["--no-sandbox"] * (os.geteuid() == 0), (tmp_path / "r.html").as_uri())
    plots = (matplotlib.image.imread(tmp_path / "r.png")[260:, :, :3] * 255).round()  # below the table and its key
    for colour in (
        (31, 119, 180),
        (255, 127, 14),
        (44, 160, 44),
        (214, 39, 40),
        (253, 231, 37),
    ):  # 4 curves, and the best cell
        assert (abs(plots - colour).max(-1) < 30).sum() > 100, colour


def test_a_failure_does_not_stop_the_rest(cli, settings, tmp_path):
    sweep = write_sweep(tmp_path, settings | {"warmup_ratio": 0}, {"learning_rate": [1e30, 1e-3]})
    output = cli("sweep", sweep, status=1)
    assert (
        "cannot rank" in output
        and "1 of 2 points failed" in output
        and RunFolder(tmp_path / "sweep/lr-0.001").state() == "finished"
    )
    assert (
        "--retry_failed" in cli("sweep", sweep, status=1) and not metadata_of(tmp_path / "sweep/lr-1e+30")["attempts"]
    )
    cli("sweep", sweep, "--retry_failed", status=1)
    assert len(metadata_of(tmp_path / "sweep/lr-1e+30")["attempts"]) == 1
    report = cli("report", tmp_path / "sweep")
    assert "The loss or gradient was not finite" in report
    command = next(line for line in report.splitlines() if line.strip().startswith("finetune inspect"))
    assert "An example" in cli(*shlex.split(command, comments=True)[1:])


def test_ctrl_c_saves_the_point_and_shows_no_traceback(settings, tmp_path):
    sweep = write_sweep(tmp_path, settings | {"max_steps": 10**6, "save_total_limit": 1}, {"seed": [1, 2]})
    command = [sys.executable, "-m", "finetune", "sweep", sweep, "--nproc_per_node", "2"]
    with (tmp_path / "out.txt").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        until(lambda: "step 2/" in (tmp_path / "out.txt").read_text(), 300)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(120) == 130
    finally:
        if process.poll() is None:
            kill_tree(process)
    shown = (tmp_path / "out.txt").read_text()
    assert "seed-1: preempted. Run the sweep again" in shown and "Traceback" not in shown
    assert list(tmp_path.glob("sweep/seed-1/checkpoint-*")) and not (tmp_path / "sweep/seed-2").exists()


def test_every_point_is_checked_before_any_starts(cli, settings, tmp_path):
    for grid, message in (
        ({"learning_rate": [1, -1]}, "got -1"),
        ({"config_overrides": ["", "attention_dropout=1"]}, "dropout"),
        ({"seed": [1, "1"]}, "twice"),
    ):
        assert message in cli("sweep", write_sweep(tmp_path, settings, grid), status=2)
    assert "Did you mean 'overrides'" in cli("sweep", write_sweep(tmp_path, settings, override={}), status=2)
    assert not (tmp_path / "sweep").exists()


def test_a_budget_sets_the_steps(cli, settings, tmp_path):
    def steps(grid, budget):
        lines = cli("sweep", write_sweep(tmp_path, settings, grid, budget=budget), "--dry_run").splitlines()
        return [int(line.split()[2].replace(",", "")) for line in lines[1:3]]

    assert steps({"global_batch_size": [2, 4]}, {"tokens": 68_000}) == pytest.approx([200, 100], rel=0.03)
    apart, together = steps({"prefix_group_size": [1, 4]}, {"flops": 1e10})
    assert together > 1.4 * apart and not (tmp_path / "sweep").exists()


def test_a_queued_sweep(cli, settings, tmp_path, monkeypatch):
    queue = Simulated(tmp_path / "bin", monkeypatch)
    argv = ["sweep", write_sweep(tmp_path, settings), "--scheduler", "pbs", "--gpus", 0]
    for _ in range(2):
        assert "waits for room" in cli(*argv, "--max_queued", 3) and len(queue.submitted()) == 3
    write_sweep(tmp_path, settings, GRID | {"global_batch_size": [2, 4, 6]})
    assert cli(*argv).count(": live") == 3 and len(queue.live()) == 6
    assert "wandb_group: sweep\n" in (tmp_path / "sweep/batch-6_lr-0.003/job/recipe.yaml").read_text()
    assert cli(*argv, "--cancel", "--dry_run").count("would be stopped") == 6
    assert len(queue.live()) == 6
    cli(*argv, "--cancel")
    assert not queue.live()
    assert "No point of this sweep" in cli(*argv, "--cancel")


def test_the_one_line_script(settings, tmp_path):
    write_sweep(tmp_path, settings)
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    output = run(ROOT / "scripts/sweep.sh", "base.yaml", "out", "1e-6,3e-6", "2", "--dry_run", cwd=tmp_path, env=env)
    assert "batch-2_lr-1e-06" in output and "batch-2_lr-3e-06" in output


ECHOES = "".join(f"[rank{n}]: RuntimeError: Connection closed by peer [10.0.0.{n}]:4{n}\n" for n in range(100))


@pytest.mark.parametrize(
    ("log", "title"),
    [
        (ECHOES + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n", "Out of memory"),
        (ECHOES + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n", "The host ran out of memory"),
        (
            "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n" + ECHOES,
            "A collective timed out",
        ),
        (ECHOES + "OSError: [Errno 122] Disk quota exceeded\n", "The disk or quota is full"),
        ("CUDA out of memory\nfinetune: attempt started\n" + ECHOES, "A rank or node was lost"),
    ],
    ids=lambda text: text[-12:],
)
def test_the_first_real_cause_of_a_dead_run(cli, settings, tmp_path, log, title):
    folder = tmp_path / "run"
    Trainer(load_recipe(**settings | {"output_dir": folder, "max_steps": 1})).train()
    write_json(
        folder / "metadata.json",
        metadata_of(folder) | {"state": "running", "host": "other", "heartbeatAt": "2020-01-01T00:00:00+00:00"},
    )
    write_text(folder / "job/slurm-7.out", log)
    output = cli("report", folder)
    assert f"run is dead. {title}." in output and "100 x [rank0]" in output and output.count("closed by peer") <= 2
