"""finetune doctor"""

import socket
import sys
from dataclasses import asdict

from finetune.cli.flags import Parser, print_json
from finetune.cluster.doctor import check_installation, check_machine, check_recipe
from finetune.support.launch import detect_launch


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Run it under your launcher to try the network. Takes --recipe and the flags of `train`.")
    parser.switch("--json", "print JSON")
    parser.parse_known_args(argv)  # answers --help at once. Recipe flags need libraries that may be broken
    launch, results = detect_launch(), check_installation()
    installed = all(result.status == "ok" for result in results)
    if installed:
        parser.add_recipe_flags()
    arguments = parser.parse(argv) if installed else parser.parse_known_args(argv)[0]
    if installed:
        results += check_machine(launch)
        if (arguments.recipe or arguments.settings) and launch.rank == 0:
            results += check_recipe(arguments.recipe, arguments.settings, launch)
    elif launch.rank:  # there is no group through which to tell rank 0
        print(f"{socket.gethostname()}: {[r.detail for r in results if r.status == 'failed']}", file=sys.stderr)
    healthy = all(result.status != "failed" for result in results)
    if launch.rank == 0 and arguments.json:
        print_json({"ok": healthy, "checks": [asdict(result) for result in results]})
    elif launch.rank == 0:
        for result in results:
            text = "\n".join(filter(None, (result.detail, result.remedy and f"Fix: {result.remedy}")))
            print(f"{result.status:<8}{result.name:<22}" + text.replace("\n", "\n" + " " * 30))
    return int(not healthy and launch.rank == 0)  # a launcher would end rank 0 before it had printed
