"""Settings and checks for jobs that go through a scheduler."""

from ranks import until

from finetune.run.folder import RunFolder

AWKWARD = "a b'$(touch pwned)\"%j;#"


def training(folder, step=2):
    return until(lambda: RunFolder(folder).state() == "running" and len(RunFolder(folder).metrics()) >= step, 200)
