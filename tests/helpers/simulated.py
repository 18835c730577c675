"""PBS's and Flux's commands, simulated: jobs are recorded when submitted, and run when the test says so."""

import os
import subprocess

_COMMON = """#!/bin/bash
here=$(dirname "$0")
submit() {
  id="$(($(wc -l <"$here/queue") + 1)).sim"
  echo "$id $PWD/$1" >>"$here/queue" && touch "$here/$id" && echo "$id"
}
on_two_nodes() { "$@" & "$@"; wait; }
"""
_COMMANDS = {
    "qsub": 'submit "$1"',
    "qstat": '[ -e "$here/$1" ] && echo "$1 Q" || { echo "qstat: Unknown Job Id $1" >&2; exit 153; }',
    "qdel": 'rm "$here/$1"',
    "pbsdsh": '[ "$1" = -- ] && shift && on_two_nodes "$@"; exit 0',
    "hostname": "echo 127.0.0.1",
    "flux": """case "$*" in
  "getattr jobid") echo "$SIMULATED_ID" ;;
  "getattr size") exit 1 ;;
  "batch "*) [ -z "$SIMULATED_ID" ] && submit "$2" ;;  # inside a job, this would start a job within it
  "--parent batch "*) submit "$3" ;;
  "jobs --no-header --format={state} "*) [ -e "$here/$4" ] && echo SCHED || echo INACTIVE ;;
  "cancel "*) rm "$here/$2" ;;
  "run --nodes=2 --ntasks=2 --cores-per-task="*) shift 4; on_two_nodes "$@" ;;
  *) exit 9 ;;
esac""",
}


class Simulated:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        (folder / "queue").touch()
        for name, body in _COMMANDS.items():
            (folder / name).write_text(f"{_COMMON}{body}\n")
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def submitted(self):
        return [line.split(" ", 1) for line in (self.folder / "queue").read_text().splitlines()]

    def live(self):
        return sorted(path.name for path in self.folder.glob("*.sim"))

    def start(self, number=-1):
        job_id, script = self.submitted()[number]
        (self.folder / job_id).unlink()
        env = os.environ | {"PBS_JOBID": job_id, "SIMULATED_ID": job_id, "CUDA_VISIBLE_DEVICES": ""}
        with open(os.path.join(os.path.dirname(script), "job.out"), "a") as output:
            return subprocess.Popen(
                ["bash", script], cwd="/", env=env, stdout=output, stderr=output, start_new_session=True
            )
