"""`finetune plan` estimates a run's memory, disk and hours. `finetune.estimate` computes what this module prints."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import GpuFlags, mebibytes, print_json
from finetune.cli.schema import Parser, RecipeFlags
from finetune.config.flags import count, flag, number, switch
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

    @property
    def host_bytes(self) -> float:
        return (self.host_memory or math.inf) * 2**20


Lines = list[tuple[str, str]]  # Each line of the plan's table has a label and a text.


def _size_lines(sizes: dict[str, int]) -> Lines:
    return [(f"  {part}", size(amount)) for part, amount in sizes.items() if part != "total"]


def _memory_lines(label: str, memory: dict[str, int], usable: int | None, where: str = "") -> Lines:
    text = size(memory["total"])
    if usable:
        verdict = "fits" if memory["total"] <= usable else "DOES NOT FIT"
        text += f" of {size(usable)}{where}: {verdict}"
    return [(label, text), *_size_lines(memory)]


def _describe_longest_row(plan: dict[str, Any]) -> str:
    if not plan["longest_row"]:
        return "none, in this layout"
    needs = f"{plan['longest_row_memory_level']} and {size(plan['longest_row_host_memory'])} per host"
    text = f"{plan['longest_row']:,} tokens in this layout, with the memory level {needs}"
    if plan["longest_row_chunk_tokens"]:
        text += f", in chunks of {plan['longest_row_chunk_tokens']:,}"
    elif not plan["host_memory_usable"]:
        text += ". For longer ones, in chunks, give --host_memory"
    return text


def _work_lines(plan: dict[str, Any]) -> Lines:
    """Return the lines on tokens, FLOPs, traffic and time."""
    tokens = f"{plan['tokens']:,}, of which {plan['computed_tokens']:,} are computed: {plan['token_saving']:.2f}x fewer"
    lines = [("Tokens", tokens), ("FLOPs", f"{plan['flops']:.2e}")]
    shares = plan["attention_kernels"]
    if shares:
        lines.append(("Attention's FLOPs", ", ".join(f"{share:.1%} on {kernel}" for kernel, share in shares.items())))
    if plan["traffic"]:
        lines.append(("Sent by a rank", f"{size(sum(plan['traffic'].values()))} a step"))
        lines += _size_lines(plan["traffic"])
    if plan["gpu"]:
        assumed = f"at {plan['utilisation']:.0%} of the GPUs' peak, or less in a slower kernel, by the slowest rank"
        lines.append(("Hours", f"{hours(plan['hours'])} {assumed}"))
        lines += [(f"  {part}", hours(value)) for part, value in plan["hours_by_part"].items() if value]
    return lines


def describe(plan: dict[str, Any]) -> str:
    """Return the result of `forecast` as text."""
    lines = [
        ("Layout", plan["layout"]),
        ("Steps", f"{plan['steps']:,}, each of {plan['step_holds']}"),
        *describe_mixture(plan["mixture"]),
        *(("Chosen", text) for text in plan["chosen"]),
        ("Memory level", f"{plan['memory_level']}, for micro-batches of up to {plan['micro_batch_tokens']:,} tokens"),
    ]
    if plan["chunks"]:
        lines.append(("Chunks", plan["chunks"]))
    if plan["gpu_memory_usable"]:
        where = f" usable on {plan['gpu']}"
        lines += _memory_lines("Memory per GPU", plan["gpu_memory"], plan["gpu_memory_usable"], where)
    lines += _memory_lines("Memory per host", plan["host_memory"], plan["host_memory_usable"])
    if plan["gpu"]:
        lines.append(("Longest row that fits", _describe_longest_row(plan)))
    lines.append(("Disk", size(plan["disk_bytes"])))
    lines += _work_lines(plan)

    savings = [("prefix_group_size", "batch", "fewer tokens", "fewer FLOPs")]
    for saving in plan["savings"]:
        fewer_tokens = f"{saving['token_saving']:.2f}x"
        fewer_flops = f"{saving['flop_saving']:.2f}x"
        savings.append((saving["prefix_group_size"], saving["global_batch_size"], fewer_tokens, fewer_flops))
    sections = [
        "Estimates, from a model of memory that has been checked only on a CPU:\n" + table(lines, "  "),
        "Saving against whole documents with full recomputation and full logits:\n" + table(savings, "  "),
    ]
    if plan["suggestions"]:
        sections.append("Suggestions:\n" + "\n".join(f"  - {text}" for text in plan["suggestions"]))
    return "\n\n".join(sections)


def planned_run(options: Options) -> "Run":
    """Resolve the run that the flags describe, on its shards or on made-up books. No weights are downloaded."""
    from finetune.config.layout import resolve_layout
    from finetune.data.synthetic import TAIL, read_books
    from finetune.run.inputs import check_inputs

    # The user's files are read before the slow imports, so that a mistake in them is refused at once.
    recipe = options.load_recipe()
    books = read_books(options.books) if options.books else None
    if options.max_length and recipe.data:
        recipe = recipe.model_copy(update={"data_options": recipe.data_options | {"max_length": options.max_length}})
    elif options.max_length and not books:
        books = [(options.max_length - TAIL, 1)] * options.rows
    ranks = options.nodes * options.gpus
    if not recipe.data:
        resolve_layout(recipe, ranks, options.gpus)
    check_inputs(recipe, with_data=not books)
    for key in ("init_from_checkpoint", "branch_from_checkpoint", "resume_from_checkpoint"):
        checkpoint = getattr(recipe, key)
        if checkpoint and not Path(checkpoint).expanduser().exists():
            log.warning(f"{checkpoint} is not there yet, so the plan is for a start from the model.")
            recipe = recipe.model_copy(update={key: None})

    from finetune.estimate.layouts import with_layout
    from finetune.run.resolve import resolve

    run = resolve(recipe, ranks, options.gpus, books=books, download=False)
    return with_layout(run, options.gpus, options.described_gpu(), options.host_bytes)[0] if recipe.data else run


def main(argv: list[str]) -> None:
    more = "Needs no GPU, and only the model's config. Takes --recipe and the flags of `train`."
    options = Parser("plan", Options, more).parse(argv)
    gpu = options.described_gpu()
    run = planned_run(options)

    from finetune.estimate.forecast import forecast

    plan = forecast(run.still_to_come(), options.gpus, gpu, options.utilisation, options.host_bytes)
    if options.json:
        print_json(plan)
    else:
        say(describe(plan))
