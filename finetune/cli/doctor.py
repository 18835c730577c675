"""`finetune doctor` checks the installation, the devices and a recipe, and says how to fix what fails."""

import socket
import sys
from dataclasses import asdict, dataclass

from finetune.cli.flags import print_json
from finetune.cli.schema import Parser, RecipeFlags
from finetune.cluster.doctor import check_installation, check_machine, check_recipe
from finetune.config.flags import switch
from finetune.support.launch import detect_launch

_MORE = "Run it under your launcher to try the network. Takes --recipe and the flags of `train`."
_STATUS_WIDTH = 8
_NAME_WIDTH = 22


@dataclass(frozen=True, kw_only=True)
class OwnOptions:
    """The flags that can be read even if the installation is broken."""

    json: bool = switch("print JSON")


@dataclass(frozen=True, kw_only=True)
class Options(OwnOptions, RecipeFlags):
    """All of the doctor's flags, with those of a recipe."""


def main(argv: list[str]) -> int:
    # A recipe's flags need libraries that may be broken, so they are read only once those have been checked.
    known, _ = Parser("doctor", OwnOptions, _MORE).parse_known_args(argv)
    options = OwnOptions(**vars(known))
    launch = detect_launch()
    results = check_installation()
    if all(result.status == "ok" for result in results):
        options = Parser("doctor", Options, _MORE).parse(argv)
        results += check_machine(launch)
        if (options.recipe or options.settings) and launch.rank == 0:
            results += check_recipe(options.recipe, options.settings, launch)
    elif launch.rank:  # There is no process group through which to tell rank 0.
        failures = [result.detail for result in results if result.status == "failed"]
        print(f"{socket.gethostname()}: {failures}", file=sys.stderr)
    if launch.rank:
        return 0  # If another rank failed, a launcher would end rank 0 before it had printed.

    healthy = all(result.status != "failed" for result in results)
    if options.json:
        print_json({"ok": healthy, "checks": [asdict(result) for result in results]})
    else:
        indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
        for result in results:
            fix = result.remedy and f"Fix: {result.remedy}"
            text = "\n".join(filter(None, (result.detail, fix)))
            print(f"{result.status:<{_STATUS_WIDTH}}{result.name:<{_NAME_WIDTH}}" + text.replace("\n", "\n" + indent))
    return 0 if healthy else 1
