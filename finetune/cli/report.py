"""finetune report"""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.flags import Parser
from finetune.support.console import log, printable, say, table

if TYPE_CHECKING:
    from finetune.evaluation.report.ranking import Ranking
    from finetune.evaluation.report.summary import RunSummary

_MARKERS = "*o+x#@"


def _plot(runs: list["RunSummary"], key: str, title: str, form: str) -> str:
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.plot_size(min(100, shutil.get_terminal_size().columns), 14)
    plotext.title(title)
    for run, marker in zip(runs, _MARKERS, strict=False):
        if run.curve(key)[0]:
            plotext.plot(*run.curve(key), marker=marker if len(runs) > 1 or key == "eval_loss" else "braille")
    plotext.xlim(0, max(run.step for run in runs))
    last = max(run.step for run in runs)
    plotext.xticks(sorted({max(1, round(last * quarter / 4)) for quarter in range(5)}))
    low, high = (pick(value for run in runs for value in run.curve(key)[1]) for pick in (min, max))
    ticks = sorted({low + (high - low) * third / 3 for third in range(4)})  # on every third of the ten lines
    plotext.yticks(ticks, [format(tick, form).rjust(9) for tick in ticks])
    return str(plotext.uncolorize(plotext.build())).rstrip()


def _describe(ranking: "Ranking") -> str:
    runs, sections = ranking.runs, [table(ranking.cells())]
    if len(runs) > 1:
        sections[0] += f"\nRanked by {ranking.by}; --rank_by chooses another measure."
    for measure, sentences in ranking.verdicts().items():
        sections.append(printable("\n  ".join([f"By {measure}:", *sentences])))
    drawn = [run for run in runs if run.curve("loss")[0]][: len(_MARKERS)]
    if drawn and "utf" in (sys.stdout.encoding or "").lower():
        if len(drawn) > 1:
            sections.append(table(zip(_MARKERS, (run.name for run in drawn), strict=False), "  "))
        sections.append(_plot(drawn, "loss", "Loss by step", ".4g"))
        if any(run.curve("eval_loss")[0] for run in drawn):
            sections.append(_plot(drawn, "eval_loss", "Validation loss by step", ".4g"))
        sections.append(_plot(drawn, "tokens_per_second", "Tokens per second", ",.0f"))
    for run in runs:
        if found := run.diagnosis:
            lines = [f"{run.name} {'failed' if run.state == 'failed' else 'is dead'}. {found.title}."]
            lines += found.evidence.splitlines()
            lines += [f"Fix: {found.advice}", "In its logs:" if found.repeated else ""]
            lines += [f"  {count} x {line}" for count, line in found.repeated]
            sections.append(printable("\n  ".join(filter(None, lines))))
    return "\n\n".join(sections)


def main(argv: list[str]) -> None:
    parser = Parser("report", "Works on live runs too.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the output_dir of a run or of a sweep")
    parser.flag(
        "--rank_by",
        "eval_loss, best_eval_loss, or a column such as accuracy_per_pair",
        default="eval_loss",
        metavar="MEASURE",
    )
    parser.flag("--html", "also write one page that needs no network", type=Path, metavar="FILE")
    parser.flag("--csv", "also write the table", type=Path, metavar="FILE")
    arguments = parser.parse(argv)
    from finetune.cluster.jobs import live_job
    from finetune.evaluation.report.ranking import Ranking
    from finetune.evaluation.report.summary import read_runs
    from finetune.support.files import write_text

    runs = read_runs([path.expanduser() for path in arguments.runs], live_job)
    ranking = Ranking.of(runs, arguments.rank_by)
    say(_describe(ranking))
    if len({run.validation for run in runs if run.eval_loss is not None}) > 1:
        log.warning("These runs were validated on different data. Only those with the most usual rank by that loss.")
    if arguments.html:
        from finetune.evaluation.report.page import render_page

        write_text(arguments.html, render_page(ranking))
    if arguments.csv:
        write_text(arguments.csv, ranking.as_csv())
    for path in filter(None, (arguments.html, arguments.csv)):
        say(f"Wrote {path}")
