"""finetune doctor"""

import socket
import sys
from dataclasses import asdict, dataclass

from finetune.cli.flags import print_json
from finetune.cli.schema import Parser, RecipeFlags, switch
from finetune.cluster.doctor import check_installation, check_machine, check_recipe
from finetune.support.launch import detect_launch

_MORE = "Run it under your launcher to try the network. Takes --recipe and the flags of `train`."


@dataclass(frozen=True, kw_only=True)
class OwnOptions:
    json: bool = switch("print JSON")


@dataclass(frozen=True, kw_only=True)
class Options(OwnOptions, RecipeFlags):
    pass


def main(argv: list[str]) -> int:
    # A recipe's flags need libraries that may be broken, so they are read only once those have been checked.
    options = OwnOptions(**vars(Parser("doctor", OwnOptions, _MORE).parse_known_args(argv)[0]))
    launch = detect_launch()
    results = check_installation()
    if all(result.status == "ok" for result in results):
        options = Parser("doctor", Options, _MORE).parse(argv)
        results += check_machine(launch)
        if (options.recipe or options.settings) and launch.rank == 0:
            results += check_recipe(options.recipe, options.settings, launch)
    elif launch.rank:  # there is no group through which to tell rank 0
        print(f"{socket.gethostname()}: {[r.detail for r in results if r.status == 'failed']}", file=sys.stderr)
    healthy = all(result.status != "failed" for result in results)
    if launch.rank == 0 and options.json:
        print_json({"ok": healthy, "checks": [asdict(result) for result in results]})
    elif launch.rank == 0:
        for result in results:
            text = "\n".join(filter(None, (result.detail, result.remedy and f"Fix: {result.remedy}")))
            print(f"{result.status:<8}{result.name:<22}" + text.replace("\n", "\n" + " " * 30))
    return int(not healthy and launch.rank == 0)  # a launcher would end rank 0 before it had printed
