"""Warns about settings that are allowed, but seldom meant. `plan`, `submit` and `train` all give the warnings."""

import math

from finetune.data.packer import describe_records
from finetune.data.records.fields import TEACHER_PROMPT
from finetune.data.shards.listing import VALIDATION
from finetune.data.steps import sample_steps
from finetune.run.run import Run
from finetune.support.console import counted

_FEW_STEPS = 10


def _flags_that_use_all_ranks(run: Run, busy_groups: int) -> str:
    """Return the flags of the least sequence parallelism that leaves at most `busy_groups` data groups."""
    ranks = run.layout.ranks // run.layout.tensor
    sequence = next(size for size in range(1, ranks + 1) if ranks % size == 0 and ranks // size <= busy_groups)
    # Ulysses on more ranks than there are heads would only pad the heads, so a ring takes the rest.
    ulysses = max(size for size in range(1, run.shape.heads + 1) if sequence % size == 0)
    flags = f"--seq_parallel_size {sequence}"
    if ulysses < sequence:
        flags += f" --ring_size {sequence // ulysses}"
    return flags


def _idle_ranks(run: Run) -> list[str]:
    """Return a warning if the median step has no work for some of the data groups."""
    layout = run.layout
    if layout.data == 1:
        return []
    busy_groups = []
    for step in sample_steps(run.train, run.order, run.planner, run.schedule.steps):
        if step.shares:
            busy_groups.append(sum(1 for work in step.shares[0] if work.computed_tokens))
    if not busy_groups:
        return []
    usual = sorted(busy_groups)[len(busy_groups) // 2]
    if usual == layout.data:
        return []
    flags = _flags_that_use_all_ranks(run, usual)
    batch = math.ceil(layout.batch * layout.data / usual)
    return [
        f"{(layout.data - usual) * layout.group} of the {layout.ranks} ranks are idle: a step has work for only "
        f"{usual} of the {layout.data} data groups. To use them with the same steps: {flags}. Or take fewer ranks, or "
        f"larger steps with --global_batch_size {batch}."
    ]


def beyond_positions(run: Run) -> str | None:
    """Say so if a document is longer than the model is made for. Raising the rope's base also extends a model."""
    longest = run.longest_document
    is_stated = "max_position_embeddings" in run.recipe.config_overrides
    extended_length = 0 if is_stated else run.model.extended_length or 0
    if longest <= max(run.spec.positions, extended_length):
        return None
    noun = "prompt, with its replies of max_new_tokens," if run.recipe.scorer else "document"
    return (
        f"The longest {noun} has {longest:,} tokens, and the model is made for {run.spec.positions:,}. "
        "To extend it, raise max_position_embeddings and rope_theta, or set rope_scaling, in config_overrides."
    )


def _few_steps(run: Run) -> list[str]:
    if run.schedule.steps >= _FEW_STEPS or run.recipe.max_steps > 0 or not run.recipe.do_train:
        return []
    steps = counted(run.schedule.steps, "step")
    advice = "Raise num_train_epochs, lower the batch, or add data."
    if any(len(dataset.index.row) > 2 * len(dataset.shards) for dataset in run.train) and not run.packed:
        advice = "Its batch counts rows, and each row holds many examples. With --data, a batch counts examples."
    return [f"This run has only {steps}, so the model will change little. {advice}"]


def _about_the_data(run: Run) -> list[str]:
    """Say what packing `data` has left out, or which held-out shards the run passes over."""
    if run.packed:
        manifest = run.packed.manifest
        sentences = list(describe_records(manifest["input"] | {"pairs": 0}, run.packed.folder))
        if manifest["unused_fields"]:
            sentences.append(f"Fields that are not trained on: {', '.join(manifest['unused_fields'])}.")
        return sentences
    if run.validation:
        return []
    held_out = [each.shards.folder / VALIDATION for each in run.train if each.shards.manifests()]
    return [
        f"The held-out data in {folder} is not used. To validate on it, add --tokenized_mds_validation {folder}"
        for folder in held_out
        if folder.is_dir()
    ]


def _unread_teacher_prompts(run: Run) -> list[str]:
    wanted = run.objective.second_model
    if (wanted and wanted.has_own_prompt) or not any(TEACHER_PROMPT in each.index.columns for each in run.train):
        return []
    return [f"The data has a {TEACHER_PROMPT}, which only --objective distill reads."]


def concerns(run: Run, on_cpu: bool) -> list[str]:
    """Return the text of each warning about a run."""
    warnings = [*run.assumptions, *_idle_ranks(run), *_few_steps(run), *_about_the_data(run)]
    warnings += _unread_teacher_prompts(run)
    if problem := beyond_positions(run):
        warnings.append(problem)
    if run.recipe.deterministic and not on_cpu:
        warnings.append(
            "full_determinism makes flash attention's backward pass slower, by as much as 9x on long rows by "
            "others' reports, and takes more memory, which the estimate counts. Drop it unless you need it."
        )
    return warnings
