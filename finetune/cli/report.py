"""finetune report"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.flags import home_path
from finetune.cli.schema import Parser, argument, flag
from finetune.support.console import log, printable, say, table
from finetune.support.errors import UserError
from finetune.support.files import writing

if TYPE_CHECKING:
    from finetune.evaluation.report.ranking import Ranking
    from finetune.evaluation.report.summary import RunSummary

_MARKERS = "*o+x#@"


@dataclass(frozen=True, kw_only=True)
class Options:
    runs: tuple[Path, ...] = argument(
        "the output_dir of a run or of a sweep", read=home_path, takes="several", metavar="RUN"
    )
    rank_by: str = flag(
        "eval_loss, best_eval_loss, or a column such as accuracy_per_pair. Add :lower or :higher for its direction",
        "eval_loss",
        metavar="MEASURE",
    )
    html: Path | None = flag("also write one page that needs no network", read=home_path, metavar="FILE")
    csv: Path | None = flag("also write the table", read=home_path, metavar="FILE")


def _refuse_other_file(path: Path | None, is_a_report: Callable[[bytes], bool]) -> None:
    """A report replaces an earlier report, and no other file."""
    if path and path.is_file() and path.stat().st_size:
        with writing(path), path.open("rb") as file:
            if not is_a_report(file.read(2**16)):
                raise UserError(f"{path} exists, and is not an earlier report. Choose another name.")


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
        sections[0] += f"\nRanked by {ranking.by.name}; --rank_by chooses another measure."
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
    options = Parser("report", Options, "Works on live runs too.").parse(argv)
    if options.html and options.csv and options.html.resolve() == options.csv.resolve():
        raise UserError("--html and --csv name the same file. Give each its own.")
    _refuse_other_file(options.html, lambda start: start.startswith(b"<!") and b'id="ranking"' in start)
    _refuse_other_file(options.csv, lambda start: start.startswith(b"rank,run,state,"))
    from finetune.cluster.jobs import live_job
    from finetune.evaluation.report.ranking import Ranking
    from finetune.evaluation.report.summary import read_runs
    from finetune.support.files import write_text

    runs = read_runs(list(options.runs), live_job)
    ranking = Ranking.of(runs, options.rank_by)
    say(_describe(ranking))
    if ranking.note:
        log.warning(ranking.note)
    if options.html:
        from finetune.evaluation.report.page import render_page

        write_text(options.html, render_page(ranking))
    if options.csv:
        write_text(options.csv, ranking.as_csv())
    for path in filter(None, (options.html, options.csv)):
        say(f"Wrote {path}")
