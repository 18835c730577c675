"""finetune inspect"""

import sys
from typing import TYPE_CHECKING, Any

from finetune.commands.flags import Parser, number, print_json
from finetune.console import printable, table
from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.data.shards.mixture import Dataset

_CONTEXT = 40  # tokens shown at each end of a long stretch


def _histogram(lengths: Any) -> list[dict[str, int]]:
    import numpy as np

    counts, edges = np.histogram(lengths, np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int)))
    return [
        {"from": int(a), "to": int(b) - 1, "documents": int(n)}
        for a, b, n in zip(edges, edges[1:], counts, strict=False)
    ]


def _savings(dataset: "Dataset") -> dict[int, float]:
    """With one group to a step, on one rank."""
    from finetune.batching.step import Planner
    from finetune.config.layout import Layout
    from finetune.planning.forecast import GROUP_SIZES
    from finetune.planning.job import ROOM_FOR_BRANCHES, make_order
    from finetune.planning.work import estimate_work

    savings = {}
    for size in GROUP_SIZES:
        planner = Planner(Layout(1, 1, 1, 1, size), int(dataset.index.row_length.max()) + ROOM_FOR_BRANCHES, True, 0)
        order = make_order([dataset], size, size, 0)
        work = estimate_work([dataset], order, planner, order.steps_per_epoch)
        savings[size] = work.tokens / work.computed_tokens if work.computed_tokens else 1.0
    return savings


def _statistics(dataset: "Dataset", manifest: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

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
        "saving_by_prefix_group_size": _savings(dataset),
        "length_histogram": _histogram(index.length),
        "fingerprint": index.fingerprint,
    }


def _example(dataset: "Dataset", row: int, document: int, tokenizer: Any) -> list[dict[str, Any]]:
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
            {"target": bool(marks[0]), "tokens": len(part), "text": folded if len(part) > 3 * shown else text(part)}
        )
    return stretches


def _describe(found: dict[str, Any]) -> str:
    loose = f"; {count:,} more lie in no document" if (count := found["tokens_in_no_document"]) else ""
    idle = f"; {count:,} documents have none" if (count := found["documents_without_targets"]) else ""
    savings = ", ".join(f"{size}: {saving:.2f}x" for size, saving in found["saving_by_prefix_group_size"].items())
    lines = [
        (
            "Rows",
            f"{found['rows']:,} in {found['shards']:,} shard(s), {found['fill_rate']:.0%} full of "
            f"{found['row_capacity']:,} tokens",
        ),
        ("Documents", f"{found['documents']:,}, with {found['tokens']:,} tokens{loose}"),
        ("Targets", f"{found['target_share']:.2%} of tokens{'' if found['has_mask'] else ' (there is no mask)'}{idle}"),
        ("Prefix groups", f"{found['prefix_groups']:,}; the largest has {found['largest_group']:,} document(s)"),
        ("Tokens saved", f"by prefix_group_size, {savings}"),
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
    return (
        f"{table(lines)}\n\nDocument lengths:\n{table(bars, '  ')}\n\nAn example, with its targets in [[ ]]:\n{example}"
    )


def main(argv: list[str]) -> None:
    parser = Parser("inspect")
    parser.add_argument("shards", help="a folder or URL of MDS shards")
    parser.flag("--tokenizer", "decodes the example (default: the one that packed the shards)")
    parser.flag("--row", "the example's row", type=number(int, 0), default=0)
    parser.flag("--document", "its place in that row", type=number(int, 0), default=0)
    parser.flag("--cache_dir", "as for training")
    parser.switch("--verify", "read every row again, and check the shards' hashes")
    parser.switch("--json", "print JSON")
    arguments = parser.parse(argv)
    from finetune.console import log
    from finetune.data.shards.index import scan
    from finetune.data.shards.mixture import open_dataset
    from finetune.data.tokenizer import load_tokenizer
    from finetune.hub import fetch
    from finetune.storage import cache_root

    dataset = open_dataset(arguments.shards, cache_root(arguments.cache_dir))
    manifest = next(iter(dataset.shards.manifests()), {})
    found = _statistics(dataset, manifest)
    if arguments.verify:
        found["verified"] = {"hashes": dataset.shards.check_hashes(), "rows": len(scan(dataset.shards).row_length)}
    tokenizer = None
    try:
        if name := arguments.tokenizer or manifest.get("tokenizer", {}).get("name"):
            tokenizer = load_tokenizer(fetch(name))
    except UserError:
        if arguments.tokenizer:
            raise
    if not tokenizer:
        log.warning(
            "The shards' tokenizer is not at hand, so the example shows token ids. Give --tokenizer to decode it."
        )
    found["example"] = _example(dataset, arguments.row, arguments.document, tokenizer)
    print_json(found) if arguments.json else print(_describe(found))
