"""finetune inspect"""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import count, number, print_json
from finetune.cli.schema import Parser, argument, flag, switch
from finetune.support.console import counted, printable, table
from finetune.support.errors import UserError

if TYPE_CHECKING:
    from finetune.data.shards.mixture import Dataset

_CONTEXT = 40  # tokens shown at each end of a long stretch
_TREE_LINES = 24


@dataclass(frozen=True, kw_only=True)
class Options:
    shards: str = argument("a folder or URL of MDS shards")
    tokenizer: str | None = flag("decodes the example (default: the one that packed the shards)")
    row: int = flag("the example's row", 0, read=number(int, 0))
    document: int = flag("its place in that row", 0, read=number(int, 0))
    step: int = flag("the step whose tree is drawn", 1, read=count)
    prefix_group_size: int = flag("and that step's group size and batch", 8, read=count)
    cache_dir: str | None = flag("as for training")
    whole: bool = switch("print all of the example, however long")
    verify: bool = switch("read every row again, and check the shards' hashes")
    json: bool = switch("print JSON")


def _histogram(lengths: Any) -> list[dict[str, int]]:
    import numpy as np

    counts, edges = np.histogram(lengths, np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int)))
    return [
        {"from": int(a), "to": int(b) - 1, "documents": int(n)}
        for a, b, n in zip(edges, edges[1:], counts, strict=False)
    ]


def _tree(dataset: "Dataset", step: int, group_size: int) -> dict[str, Any]:
    """The nodes of one step, with `global_batch_size` equal to `prefix_group_size` and the default seed."""
    from finetune.batching.trees import find_shared, lay_out
    from finetune.config.recipe import Recipe
    from finetune.data.steps import make_order

    order = make_order([dataset], group_size, group_size, Recipe().seed)
    rows = [row for _, row in order.rows(step - 1)]
    documents = [ids for row in rows for ids, targets in dataset.documents(row) if targets.any()]
    sorted_order, shared = find_shared(documents)
    nodes = lay_out([len(documents[i]) for i in sorted_order], shared)
    return {
        "step": step,
        "prefix_group_size": group_size,
        "rows": rows,
        "tokens": sum(map(len, documents)),
        "nodes": [{"parent": n.parent, "tokens": n.end - n.start, "documents": len(n.documents)} for n in nodes],
    }


def _draw(tree: dict[str, Any]) -> str:
    """Draw the nodes from the top down. A node's largest branch goes on below it, so that a long trace stays narrow."""
    nodes = tree["nodes"]
    children: dict[int, list[int]] = {}
    for place, node in enumerate(nodes):
        children.setdefault(node["parent"], []).append(place)
    lines, waiting = [], [(root, "  ", "  ") for root in reversed(children.get(-1, []))]
    while waiting:
        place, lead, indent = waiting.pop()
        node, below = nodes[place], sorted(children.get(place, []), key=lambda child: nodes[child]["documents"])
        sharing = f", shared by {node['documents']:,} documents" if node["documents"] > 1 else ""
        lines.append(f"{lead}* {counted(node['tokens'], 'token')}{sharing}")
        if below and nodes[below[-1]]["documents"] > 1:
            waiting.append((below.pop(), indent, indent))
        waiting += [(child, f"{indent}|-", f"{indent}| ") for child in reversed(below)]
    if len(lines) > _TREE_LINES:
        lines[_TREE_LINES:] = [f"  ... and {len(lines) - _TREE_LINES:,} more nodes, which --json lists"]
    computed = sum(node["tokens"] for node in nodes)
    return (
        f"Step {tree['step']} with --prefix_group_size {tree['prefix_group_size']}: "
        f"{counted(len(tree['rows']), 'row')}, "
        f"{tree['tokens']:,} tokens, of which {computed:,} are computed if it is one micro-batch:\n" + "\n".join(lines)
    )


def _statistics(dataset: "Dataset", manifest: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    from finetune.data.steps import savings_by_group_size

    index, tokens = dataset.index, int(dataset.index.length.sum())
    capacity = manifest.get("settings", {}).get("max_length") or int(index.row_length.max())
    return {
        "shards": len(dataset.shards.shards),
        "rows": len(dataset.shards),
        "documents": len(index.length),
        "tokens": tokens,
        "tokens_in_no_document": int(index.row_length.sum()) - tokens,
        "row_capacity": capacity,
        "fill_rate": tokens / capacity / len(dataset.shards),
        "has_mask": dataset.shards.has_mask,
        "target_share": int(dataset.targets.sum()) / tokens,
        "documents_without_targets": int((dataset.targets == 0).sum()),
        "prefix_groups": len(np.unique(index.group)),
        "largest_group": int(np.bincount(index.group).max()),
        "saving_by_prefix_group_size": savings_by_group_size(dataset),
        "length_histogram": _histogram(index.length),
        "fingerprint": index.fingerprint,
    }


def _example(dataset: "Dataset", row: int, document: int, tokenizer: Any, whole: bool) -> list[dict[str, Any]]:
    import numpy as np

    if row >= len(dataset.shards):
        raise UserError(f"There is no row {row}. Give --row from 0 to {len(dataset.shards) - 1}.")
    documents = dataset.shards[row].documents(use_mask=True)
    if document >= len(documents):
        raise UserError(f"Row {row} has {len(documents)} document(s). Give a --document below that.")
    ids, targets = documents[document]

    def text(part: np.ndarray) -> str:
        return (
            str(tokenizer.backend_tokenizer.decode(part.tolist(), False))
            if tokenizer
            else " ".join(map(str, part)) + " "
        )

    stretches, cuts = [], np.flatnonzero(np.diff(targets)) + 1
    for part, marks in zip(np.split(ids, cuts), np.split(targets, cuts), strict=True):
        shown = _CONTEXT * (8 if marks[0] else 1)
        folded = f"{text(part[:shown])} [... {len(part) - 2 * shown:,} tokens ...] {text(part[-shown:])}"
        stretches.append(
            {
                "target": bool(marks[0]),
                "tokens": len(part),
                "text": folded if len(part) > 3 * shown and not whole else text(part),
            }
        )
    return stretches


def _describe(found: dict[str, Any]) -> str:
    from finetune.data.steps import describe_savings

    loose = f"; {number_of:,} more lie in no document" if (number_of := found["tokens_in_no_document"]) else ""
    idle = f"; {number_of:,} documents have none" if (number_of := found["documents_without_targets"]) else ""
    lines = [
        (
            "Rows",
            f"{found['rows']:,} in {found['shards']:,} shard(s), {found['fill_rate']:.0%} full of "
            f"{found['row_capacity']:,} tokens",
        ),
        ("Documents", f"{found['documents']:,}, with {found['tokens']:,} tokens{loose}"),
        ("Targets", f"{found['target_share']:.2%} of tokens{'' if found['has_mask'] else ' (there is no mask)'}{idle}"),
        ("Prefix groups", f"{found['prefix_groups']:,}; the largest has {found['largest_group']:,} document(s)"),
        ("Tokens saved", describe_savings(found["saving_by_prefix_group_size"])),
    ]
    if "verified" in found:
        lines.append(
            (
                "Verified",
                f"every row; {found['verified']['hashes']} of {found['shards']} shard(s) list a hash, and it matches",
            )
        )
    most = max(bar["documents"] for bar in found["length_histogram"])
    bars = [
        (f"{b['from']:,} - {b['to']:,}", f"{b['documents']:,}", "#" * -(-40 * b["documents"] // most))
        for b in found["length_histogram"]
    ]
    start, end = ("\x1b[1;32m[[", "]]\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    example = "".join(
        f"{start}{printable(s['text'])}{end}" if s["target"] else printable(s["text"]) for s in found["example"]
    )
    histogram = f"Document lengths:\n{table(bars, '  ')}"
    return "\n\n".join(
        [table(lines), histogram, _draw(found["tree"]), f"An example, with its targets in [[ ]]:\n{example}"]
    )


def main(argv: list[str]) -> None:
    options = Parser("inspect", Options).parse(argv)
    from finetune.data.shards.index import scan
    from finetune.data.shards.mixture import open_dataset
    from finetune.data.tokenizer import load_tokenizer
    from finetune.support.console import log
    from finetune.support.hub import fetch
    from finetune.support.store import cache_root

    dataset = open_dataset(options.shards, cache_root(options.cache_dir))
    manifest = next(iter(dataset.shards.manifests()), {})
    found = _statistics(dataset, manifest)
    found["tree"] = _tree(dataset, options.step, options.prefix_group_size)
    if options.verify:
        found["verified"] = {"hashes": dataset.shards.check_hashes(), "rows": len(scan(dataset.shards).row_length)}
    tokenizer = None
    try:
        if name := options.tokenizer or manifest.get("tokenizer", {}).get("name"):
            tokenizer = load_tokenizer(fetch(name))
    except UserError:
        if options.tokenizer:
            raise
    if not tokenizer:
        log.warning(
            "The shards' tokenizer is not at hand, so the example shows token ids. Give --tokenizer to decode it."
        )
    found["example"] = _example(dataset, options.row, options.document, tokenizer, options.whole)
    if options.json:
        print_json(found)
    else:
        print(_describe(found))
