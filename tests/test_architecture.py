import sys

from ranks import run


def test_help_and_run_folders_need_no_heavy_library():
    script = """
import sys
from finetune import cli
for name in cli.COMMANDS:
    try:
        cli.main([name, "--help"])
    except SystemExit as end:
        assert not end.code
assert not {"torch", "transformers", "numpy"} & set(sys.modules)
import finetune.batching.step, finetune.data.pack, finetune.cluster.sweeps, finetune.evaluation.report.page
assert "torch" not in sys.modules
"""
    assert run(sys.executable, "-c", script).count("usage:") == 13
