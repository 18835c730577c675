"""finetune plan"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import GpuFlags, count, mebibytes, number, print_json
from finetune.cli.schema import Parser, RecipeFlags, flag, switch
from finetune.support.console import describe_mixture, hours, log, say, size, table
from finetune.support.limits import PLANNED_EXAMPLES

if TYPE_CHECKING:
    from finetune.run.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(GpuFlags, RecipeFlags):
    gpus: int = flag("GPUs per node", 8, read=count)
    host_memory: int | None = flag("each node's memory, as 500G (default: enough)", read=mebibytes)
    nodes: int = flag("nodes", 1, read=count)
    utilisation: float = flag("the share of peak FLOPs to assume", 0.4, read=number(float, 0.001, 1.001))
    max_length: int | None = flag(
        "with no shards: plan for unrelated rows of this length", read=number(int, 151, 10**8)
    )
    rows: int = flag("how many such rows", 1000, read=number(int, 1, PLANNED_EXAMPLES + 1))
    books: Path | None = flag("with no shards: a JSON list of [tokens, examples] per book", read=Path, metavar="FILE")
    json: bool = switch("print JSON")


def describe(plan: dict[str, Any]) -> str:
    def parts(memory: dict[str, int]) -> list[tuple[str, str]]:
        return [(f"  {part}", size(count)) for part, count in memory.items() if part != "total"]

    lines = [
        ("Layout", plan["layout"]),
        ("Steps", f"{plan['steps']:,}, each of {plan['step_holds']}"),
        *describe_mixture(plan["mixture"]),
        ("Memory level", f"{plan['memory_level']}, for micro-batches of up to {plan['micro_batch_tokens']:,} tokens"),
        *([("Chunks", plan["chunks"])] if plan["chunks"] else []),
    ]
    for title, kind, where in (("GPU", "gpu_memory", f" usable on {plan['gpu']}"), ("host", "host_memory", "")):
        total, usable = plan[kind]["total"], plan[f"{kind}_usable"]
        verdict = f" of {size(usable)}{where}: {'fits' if total <= usable else 'DOES NOT FIT'}" if usable else ""
        if usable or title == "host":
            lines += [(f"Memory per {title}", size(total) + verdict), *parts(plan[kind])]
    if plan["gpu"]:
        needs = f"{plan['longest_row_memory_level']} and {size(plan['longest_row_host_memory'])} per host"
        longest = f"{plan['longest_row']:,} tokens in this layout, with the memory level {needs}"
        if chunk := plan["longest_row_chunk_tokens"]:
            longest += f", in chunks of {chunk:,}"
        elif not plan["host_memory_usable"]:
            longest += ". For longer ones, in chunks, give --host_memory"
        lines.append(("Longest row that fits", longest if plan["longest_row"] else "none, in this layout"))
    lines += [
        ("Disk", size(plan["disk_bytes"])),
        (
            "Tokens",
            f"{plan['tokens']:,}, of which {plan['computed_tokens']:,} are computed: {plan['token_saving']:.2f}x fewer",
        ),
        ("FLOPs", f"{plan['flops']:.2e}"),
    ]
    if shares := plan["attention_kernels"]:
        lines.append(("Attention's FLOPs", ", ".join(f"{share:.1%} on {kernel}" for kernel, share in shares.items())))
    if plan["traffic"]:
        lines += [("Sent by a rank", f"{size(sum(plan['traffic'].values()))} a step"), *parts(plan["traffic"])]
    if plan["gpu"]:
        assumed = f"at {plan['utilisation']:.0%} of the GPUs' peak, or less in a slower kernel, by the slowest rank"
        lines.append(("Hours", f"{hours(plan['hours'])} {assumed}"))
        lines += [(f"  {part}", hours(value)) for part, value in plan["hours_by_part"].items() if value]
    savings = [("prefix_group_size", "batch", "fewer tokens", "fewer FLOPs")] + [
        (s["prefix_group_size"], s["global_batch_size"], f"{s['token_saving']:.2f}x", f"{s['flop_saving']:.2f}x")
        for s in plan["savings"]
    ]
    sections = [
        "Estimates, from a model of memory that has been checked only on a CPU:\n" + table(lines, "  "),
        "Saving against whole documents with full recomputation and full logits:\n" + table(savings, "  "),
    ]
    if plan["suggestions"]:
        sections.append("Suggestions:\n" + "\n".join(f"  - {text}" for text in plan["suggestions"]))
    return "\n\n".join(sections)


def planned_run(options: Options) -> "Run":
    from finetune.config.layout import resolve_layout
    from finetune.data.synthetic import TAIL, read_books
    from finetune.run.inputs import check_inputs

    # The user's files are read before the slow imports, so that a mistake in them is refused at once.
    recipe = options.load_recipe()
    books = read_books(options.books) if options.books else None
    if options.max_length and not books:
        books = [(options.max_length - TAIL, 1)] * options.rows
    ranks = options.nodes * options.gpus
    resolve_layout(recipe, ranks, options.gpus)
    check_inputs(recipe, with_data=not books)
    for key in ("init_from_checkpoint", "branch_from_checkpoint", "resume_from_checkpoint"):
        if getattr(recipe, key) and not Path(getattr(recipe, key)).expanduser().exists():
            log.warning(f"{getattr(recipe, key)} is not there yet, so the plan is for a start from the model.")
            recipe = recipe.model_copy(update={key: None})

    from finetune.run.resolve import resolve

    return resolve(recipe, ranks, options.gpus, books=books, download=False)


def main(argv: list[str]) -> None:
    more = "Needs no GPU, and only the model's config. Takes --recipe and the flags of `train`."
    options = Parser("plan", Options, more).parse(argv)
    gpu = options.described_gpu()
    run = planned_run(options)

    from finetune.estimate.forecast import forecast

    host_bytes = (options.host_memory or math.inf) * 2**20
    plan = forecast(run.still_to_come(), options.gpus, gpu, options.utilisation, host_bytes)
    if options.json:
        print_json(plan)
    else:
        say(describe(plan))
