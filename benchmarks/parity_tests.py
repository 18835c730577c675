"""The tests that compare with the plain loop, each recorded as it ends. Other arguments go to pytest."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from common import ON_GPU, Results


class Recorder:
    def __init__(self, results: Results) -> None:
        self.results, self.tests = results, dict[str, Any]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.failed:
            failure = {"failure": report.longreprtext[-3000:]} if report.failed else {}
            self.tests[report.nodeid] = {"outcome": report.outcome, "seconds": round(report.duration, 1), **failure}
            self.results.add(tests=self.tests)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the outcomes here")
    arguments, rest = parser.parse_known_args()
    try:
        import pytest
    except ImportError:
        sys.exit(f"This stage needs pytest: {sys.executable} -m pip install pytest")
    if ON_GPU:
        os.environ["SKIP_CPU_RANKS"] = "1"  # `make test` runs those that need more GPUs than there are
    tests = Path(__file__).parent.parent / "tests"
    files = [str(path) for path in sorted(tests.rglob("test_*.py")) if "mark.parity" in path.read_text()]
    options = ["-q", "-m", "parity", "-o", "addopts=", "-p", "no:cacheprovider"]  # so that no plug-in is needed
    return int(pytest.main([*files, *options, *rest], plugins=[Recorder(Results(arguments.json))]))


if __name__ == "__main__":
    sys.exit(main())
