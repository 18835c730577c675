"""Warnings about settings that are allowed, but seldom meant. `plan`, `submit` and `train` all give them."""

from finetune.data.steps import sample_steps
from finetune.run.run import Run


def _idle_ranks(run: Run) -> list[str]:
    layout, heads = run.layout, run.shape.heads
    if layout.data == 1:
        return []
    steps = sample_steps(run.train, run.order, run.planner, run.schedule.steps)
    busy = sorted(sum(bool(work.computed_tokens) for work in step.shares[0]) for step in steps if step.shares)
    if not busy or (usual := busy[len(busy) // 2]) == layout.data:
        return []
    groups = layout.ranks // layout.tensor
    sequence = next(n for n in range(1, groups + 1) if groups % n == 0 and groups // n <= usual)
    ulysses = max(n for n in range(1, heads + 1) if sequence % n == 0)  # beyond the heads, it would only pad them
    flags = f"--seq_parallel_size {sequence}" + (f" --ring_size {sequence // ulysses}" if ulysses < sequence else "")
    batch = -(-layout.batch * layout.data // usual)
    return [
        f"{(layout.data - usual) * layout.group} of the {layout.ranks} ranks are idle: a step has work for only "
        f"{usual} of the {layout.data} data groups. To use them with the same steps: {flags}. Or take fewer ranks, or "
        f"larger steps with --global_batch_size {batch}."
    ]


def concerns(run: Run, on_cpu: bool) -> list[str]:
    found = [*run.assumptions, *_idle_ranks(run)]
    longest = run.longest_document
    if longest > run.spec.positions:
        found.append(
            f"The longest document has {longest:,} tokens, and the model is made for {run.spec.positions:,}. "
            "To extend it, raise max_position_embeddings and rope_theta, or set rope_scaling, in config_overrides."
        )
    if run.recipe.deterministic and not on_cpu:
        found.append(
            "full_determinism makes flash attention's backward pass slower, by as much as 9x on long rows by "
            "others' reports, and takes more memory, which the estimate counts. Drop it unless you need it."
        )
    return found
