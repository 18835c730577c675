"""`finetune inspect` shows what is in shards: their statistics, one step's prefix tree, and one example's targets.

The command gathers everything into one mapping, and then prints that mapping as JSON or as text.
"""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import print_json
from finetune.cli.schema import Parser
from finetune.config.flags import argument, count, flag, number, switch
from finetune.support.console import counted, printable, table
from finetune.support.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from finetune.data.shards.mixture import Dataset

_CONTEXT = 40  # So many tokens are shown at each end of a long stretch that is not trained on.
_TARGET_CONTEXT = 8 * _CONTEXT  # So many are shown at each end of a long stretch of targets.
_TREE_LINES = 24
_BINS = 8
_BAR_WIDTH = 40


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


def _histogram(lengths: "np.ndarray") -> list[dict[str, int]]:
    import numpy as np

    even_edges = np.linspace(lengths.min(), lengths.max() + 1, _BINS + 1).astype(int)
    counts, edges = np.histogram(lengths, np.unique(even_edges))
    return [
        {"from": int(start), "to": int(stop) - 1, "documents": int(documents)}
        for start, stop, documents in zip(edges, edges[1:], counts, strict=False)
    ]


def _tree(dataset: "Dataset", step: int, group_size: int) -> dict[str, Any]:
    """Return one step's prefix tree, with `global_batch_size` equal to `prefix_group_size` and the default seed."""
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
        "nodes": [
            {"parent": node.parent, "tokens": node.end - node.start, "documents": len(node.documents)} for node in nodes
        ],
    }


def _draw(tree: dict[str, Any]) -> str:
    """Draw the nodes from the top down. A node's largest branch goes on below it, so that a long trace stays narrow."""
    nodes = tree["nodes"]
    children: dict[int, list[int]] = {}
    for place, node in enumerate(nodes):
        children.setdefault(node["parent"], []).append(place)
    lines = []
    # Each entry of this stack has a node, the start of that node's line, and the start of the lines below it.
    waiting = [(root, "  ", "  ") for root in reversed(children.get(-1, []))]
    while waiting:
        place, lead, indent = waiting.pop()
        node = nodes[place]
        below = sorted(children.get(place, []), key=lambda child: nodes[child]["documents"])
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

    index = dataset.index
    tokens = int(index.length.sum())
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
    """Return a document as stretches of targets and of other tokens. Unless `whole`, a long one loses its middle."""
    import numpy as np

    if row >= len(dataset.shards):
        raise UserError(f"There is no row {row}. Give --row from 0 to {len(dataset.shards) - 1}.")
    documents = dataset.shards[row].documents(use_mask=True)
    if document >= len(documents):
        raise UserError(f"Row {row} has {len(documents)} document(s). Give a --document below that.")
    ids, targets = documents[document]

    def text(part: np.ndarray) -> str:
        if tokenizer:
            return str(tokenizer.backend_tokenizer.decode(part.tolist(), False))
        return " ".join(map(str, part)) + " "

    stretches = []
    boundaries = np.flatnonzero(np.diff(targets)) + 1
    for part, mask in zip(np.split(ids, boundaries), np.split(targets, boundaries), strict=True):
        is_target = bool(mask[0])
        shown = _TARGET_CONTEXT if is_target else _CONTEXT
        if whole or len(part) <= 3 * shown:
            content = text(part)
        else:
            content = f"{text(part[:shown])} [... {len(part) - 2 * shown:,} tokens ...] {text(part[-shown:])}"
        stretches.append({"target": is_target, "tokens": len(part), "text": content})
    return stretches


def _describe_statistics(facts: dict[str, Any]) -> str:
    from finetune.data.steps import describe_savings

    rows = (
        f"{facts['rows']:,} in {facts['shards']:,} shard(s), {facts['fill_rate']:.0%} full of "
        f"{facts['row_capacity']:,} tokens"
    )
    documents = f"{facts['documents']:,}, with {facts['tokens']:,} tokens"
    if facts["tokens_in_no_document"]:
        documents += f"; {facts['tokens_in_no_document']:,} more lie in no document"
    targets = f"{facts['target_share']:.2%} of tokens"
    if not facts["has_mask"]:
        targets += " (there is no mask)"
    if facts["documents_without_targets"]:
        targets += f"; {facts['documents_without_targets']:,} documents have none"
    lines = [
        ("Rows", rows),
        ("Documents", documents),
        ("Targets", targets),
        ("Prefix groups", f"{facts['prefix_groups']:,}; the largest has {facts['largest_group']:,} document(s)"),
        ("Tokens saved", describe_savings(facts["saving_by_prefix_group_size"])),
    ]
    if "verified" in facts:
        hashes = facts["verified"]["hashes"]
        lines.append(("Verified", f"every row; {hashes} of {facts['shards']} shard(s) list a hash, and it matches"))
    return table(lines)


def _describe_histogram(bars: list[dict[str, int]]) -> str:
    most = max(bar["documents"] for bar in bars)
    lines = []
    for bar in bars:
        width = math.ceil(_BAR_WIDTH * bar["documents"] / most)
        lines.append((f"{bar['from']:,} - {bar['to']:,}", f"{bar['documents']:,}", "#" * width))
    return f"Document lengths:\n{table(lines, '  ')}"


def _describe_example(stretches: list[dict[str, Any]]) -> str:
    # On a terminal, the targets are also bold and green.
    start, end = ("\x1b[1;32m[[", "]]\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    parts = []
    for stretch in stretches:
        text = printable(stretch["text"])
        parts.append(f"{start}{text}{end}" if stretch["target"] else text)
    return "An example, with its targets in [[ ]]:\n" + "".join(parts)


def _describe(facts: dict[str, Any]) -> str:
    sections = [
        _describe_statistics(facts),
        _describe_histogram(facts["length_histogram"]),
        _draw(facts["tree"]),
        _describe_example(facts["example"]),
    ]
    return "\n\n".join(sections)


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
    facts = _statistics(dataset, manifest)
    facts["tree"] = _tree(dataset, options.step, options.prefix_group_size)
    if options.verify:
        facts["verified"] = {"hashes": dataset.shards.check_hashes(), "rows": len(scan(dataset.shards).row_length)}
    tokenizer = None
    name = options.tokenizer or manifest.get("tokenizer", {}).get("name")
    try:
        if name:
            tokenizer = load_tokenizer(fetch(name))
    except UserError:
        if options.tokenizer:
            raise
    if not tokenizer:
        log.warning(
            "The shards' tokenizer is not at hand, so the example shows token ids. Give --tokenizer to decode it."
        )
    facts["example"] = _example(dataset, options.row, options.document, tokenizer, options.whole)
    if options.json:
        print_json(facts)
    else:
        print(_describe(facts))
