"""finetune plan"""

import argparse
import math
from pathlib import Path
from typing import Any

from finetune.cli.flags import Parser, add_gpu_flags, count, mebibytes, number, print_json, recipe_of
from finetune.support.console import describe_mixture, hours, say, size, table
from finetune.support.limits import PLANNED_EXAMPLES

DEFAULT_GPU = "A100-80GB"


def described_gpu(arguments: argparse.Namespace, otherwise: str | None = None) -> Any:
    from finetune.support.gpus import find_gpu

    figures = arguments.gpu_memory, arguments.gpu_tflops
    return find_gpu(arguments.gpu or ("the GPU described" if all(figures) else otherwise or DEFAULT_GPU), *figures)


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


def main(argv: list[str]) -> None:
    parser = Parser("plan", "Needs no GPU, and only the model's config. Takes --recipe and the flags of `train`.")
    parser.flag("--gpus", "GPUs per node", type=count, default=8)
    parser.flag("--gpu", f"their type (default: {DEFAULT_GPU})")
    add_gpu_flags(parser)
    parser.flag("--host_memory", "each node's memory, as 500G (default: enough)", type=mebibytes)
    parser.flag("--nodes", "nodes", type=count, default=1)
    parser.flag("--utilisation", "the share of peak FLOPs to assume", type=number(float, 0.001, 1.001), default=0.4)
    parser.flag("--max_length", "with no shards: plan for unrelated rows of this length", type=number(int, 151, 10**8))
    parser.flag("--rows", "how many such rows", type=number(int, 1, PLANNED_EXAMPLES + 1), default=1000)
    parser.flag("--books", "with no shards: a JSON list of [tokens, examples] per book", type=Path, metavar="FILE")
    parser.switch("--json", "print JSON")
    parser.add_recipe_flags()
    arguments = parser.parse(argv)
    from finetune.config.layout import resolve_layout
    from finetune.data.synthetic import TAIL, read_books, synthetic_books
    from finetune.run.inputs import check_inputs

    # The user's files are read before the slow imports, so that a mistake in them is refused at once.
    recipe, books = recipe_of(arguments), arguments.books and read_books(arguments.books)
    layout = resolve_layout(recipe, arguments.nodes * arguments.gpus, arguments.gpus)
    gpu, start = described_gpu(arguments), recipe.parent_checkpoint
    check_inputs(recipe, with_data=not (books or arguments.max_length))
    from finetune.estimate.forecast import forecast
    from finetune.models.checkpoint.format import named_checkpoint
    from finetune.models.config import load_spec
    from finetune.models.identity import config_in
    from finetune.run.run import build_job, prepare

    parent = named_checkpoint(start) if start and Path(start).expanduser().exists() else None
    inherited = config_in(parent.manifest["identity"]) if parent else None
    if arguments.books or arguments.max_length:
        books = books or [(arguments.max_length - TAIL, 1)] * arguments.rows
        spec = load_spec(recipe, inherited)
        job = build_job(recipe, layout, spec, [synthetic_books(books, spec.marker)], [])
    else:
        job = prepare(recipe, layout, of_parent=inherited)
    if parent and recipe.branch_from_checkpoint:
        job = job.after(parent.step)
    plan = forecast(job, arguments.gpus, gpu, arguments.utilisation, (arguments.host_memory or math.inf) * 2**20)
    if arguments.json:
        print_json(plan)
    else:
        say(describe(plan))
