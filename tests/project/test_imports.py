"""Help and reports start quickly, because they import no heavy library."""

import re
import sys

from ranks import ROOT, run


def test_no_test_module_imports_another():
    modules = list((ROOT / "tests").rglob("*.py"))
    importing = [path.name for path in modules if re.search(r"^\s*(from|import) test_", path.read_text(), re.MULTILINE)]
    assert modules and not importing, "move what they share to tests/helpers/"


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
    assert run(sys.executable, "-c", script).count("usage:") == 15
