"""`finetune report` ranks runs, plots their curves in the terminal, and says why a run failed."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.schema import Parser
from finetune.config.flags import argument, flag, home_path
from finetune.support.console import log, printable, say, table
from finetune.support.errors import UserError
from finetune.support.files import writing

if TYPE_CHECKING:
    from finetune.evaluation.report.ranking import Ranking
    from finetune.evaluation.report.summary import RunSummary
    from finetune.run.diagnosis import Diagnosis

_SYMBOLS = "*o+x#@"  # Each plotted run is drawn with one of these.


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
    """Refuse to replace any file but an earlier report. `is_a_report` judges by the file's first bytes."""
    if path and path.is_file() and path.stat().st_size:
        with writing(path), path.open("rb") as file:
            if not is_a_report(file.read(2**16)):
                raise UserError(f"{path} exists, and is not an earlier report. Choose another name.")


def _plot(runs: list["RunSummary"], key: str, title: str, form: str) -> str:
    """Plot the metric `key` of some runs against the step, as text. `form` is the format of the metric's values."""
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.plot_size(min(100, shutil.get_terminal_size().columns), 14)
    plotext.title(title)
    for run, symbol in zip(runs, _SYMBOLS, strict=False):
        steps, values = run.curve(key)
        if steps:
            plotext.plot(steps, values, marker=symbol if len(runs) > 1 or key.startswith("eval_") else "braille")
    last = max(run.step for run in runs)
    plotext.xlim(0, last)
    plotext.xticks(sorted({max(1, round(last * quarter / 4)) for quarter in range(5)}))
    all_values = [value for run in runs for value in run.curve(key)[1]]
    low = min(all_values)
    high = max(all_values)
    # The plot is ten lines high, so these ticks fall on every third line.
    ticks = sorted({low + (high - low) * third / 3 for third in range(4)})
    plotext.yticks(ticks, [format(tick, form).rjust(9) for tick in ticks])
    return str(plotext.uncolorize(plotext.build())).rstrip()


def _plots(runs: list["RunSummary"]) -> list[str]:
    """Return a legend and the plots of the first few runs. The plots need a terminal that can show Unicode."""
    drawn = [run for run in runs if run.curve("loss")[0]][: len(_SYMBOLS)]
    if not drawn or "utf" not in (sys.stdout.encoding or "").lower():
        return []
    sections = []
    if len(drawn) > 1:
        sections.append(table(zip(_SYMBOLS, (run.name for run in drawn), strict=False), "  "))
    # An online run's loss stays near 0, and says nothing of its progress.
    name = "reward" if all(run.curve("reward")[0] for run in drawn) else "loss"
    sections.append(_plot(drawn, name, f"{name.title()} by step", ".4g"))
    if any(run.curve(f"eval_{name}")[0] for run in drawn):
        sections.append(_plot(drawn, f"eval_{name}", f"Validation {name} by step", ".4g"))
    sections.append(_plot(drawn, "tokens_per_second", "Tokens per second", ",.0f"))
    return sections


def _describe_failure(run: "RunSummary", diagnosis: "Diagnosis") -> str:
    outcome = "failed" if run.state == "failed" else "is dead"
    lines = [f"{run.name} {outcome}. {diagnosis.title}.", *diagnosis.evidence.splitlines(), f"Fix: {diagnosis.advice}"]
    if diagnosis.repeated:
        lines.append("In its logs:")
        lines += [f"  {count} x {line}" for count, line in diagnosis.repeated]
    return printable("\n  ".join(filter(None, lines)))


def _describe(ranking: "Ranking") -> str:
    runs = ranking.runs
    sections = [table(ranking.cells())]
    if len(runs) > 1:
        sections[0] += f"\nRanked by {ranking.by.name}; --rank_by chooses another measure."
    for measure, sentences in ranking.verdicts().items():
        sections.append(printable("\n  ".join([f"By {measure}:", *sentences])))
    sections += _plots(runs)
    for run in runs:
        diagnosis = run.diagnosis
        if diagnosis:
            sections.append(_describe_failure(run, diagnosis))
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
