import ast
import sys

from ranks import ROOT, run

# Each may import only from the levels below its own.
LEVELS = [
    ["errors"],
    ["console", "host", "hub", "launch", "recipe", "storage", "text"],
    ["layout", "recipe_files"],
    ["batching", "data", "runs"],
    ["model"],
    ["parallel"],
    ["training"],
    ["judging"],
    ["cli"],
    ["commands", "__main__"],
]


def test_imports_point_down():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for path in set((ROOT / "finetune").rglob("*.py")) - {ROOT / "finetune/__init__.py"}:
        own = path.relative_to(ROOT / "finetune").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "finetune":
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name in (own, "__version__") or level[name] < level[own], f"{path} imports {name}"


def test_help_and_run_folders_need_no_heavy_library():
    script = """
import importlib, pkgutil, sys
from finetune import cli, runs
for name in cli.COMMANDS:
    try:
        cli.main([name, "--help"])
    except SystemExit as end:
        assert not end.code
assert not {"torch", "transformers", "numpy"} & set(sys.modules)
for module in pkgutil.iter_modules(runs.__path__):
    importlib.import_module(f"finetune.runs.{module.name}")
import finetune.batching.step, finetune.data.pack
assert "torch" not in sys.modules
"""
    assert run(sys.executable, "-c", script).count("usage:") == 11
