"""These checks decide whether a resolved run may start. All of them come before the run needs its devices."""

import shutil
from pathlib import Path

from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import family_tokenizer, rules_fingerprint, vocabulary_fingerprint
from finetune.learner.setup import check_model
from finetune.models.adapter import adapter_folder
from finetune.models.checkpoint.format import ASSETS, Checkpoint, holds_model, list_checkpoints, readable
from finetune.models.model import Model, check_base_of
from finetune.models.opening import refuse_other_adapter
from finetune.models.vocabulary import untrained_tokens
from finetune.run.checkpoints import StoredWork
from finetune.run.concerns import beyond_positions
from finetune.run.folder import RunFolder
from finetune.run.identity import Identity, refuse_changes
from finetune.run.inputs import own_folder
from finetune.run.resolve import sampled_ids
from finetune.run.run import Run
from finetune.run.validation import sample_records
from finetune.support.console import log, size
from finetune.support.errors import UserError
from finetune.support.files import digest


def check_settings(run: Run) -> None:
    """Check a run against its folder, its parent and its tokenizer. This needs no weights."""
    folder = own_folder(run.recipe)
    start = run.start
    identity = run.settings_identity
    if start.earlier:
        _refuse_another_run(folder, start.earlier)
        refuse_changes(start.earlier.path, start.earlier.identity, identity)
    elif not folder.metadata() and not list_checkpoints(folder.path) and holds_model(folder.path):
        raise UserError(
            f"{folder.path} holds a trained model, with no checkpoint or metadata.json to say how it was made. "
            "Choose a new output_dir, so that it is not overwritten."
        )
    elif start.parent and start.kind == "branch":
        _check_branch(StoredWork.of(start.parent), identity)
    elif start.parent:
        _check_stage(start.parent, run)
    if not start.continued and (problem := beyond_positions(run)) and "long_documents" not in run.recipe.allow:
        raise UserError(f"{problem} To train it past that length as it is, add --allow long_documents")
    check_tokenizer_of(run.model, [*run.train, *run.validation])
    sample_records(run.recipe)


def check_weights(run: Run) -> None:
    """Fetch and check the weights of the model and of any second model, and the integrations that are reported to."""
    from finetune.run.stock import check_reporters  # This imports the stock Trainer, which takes seconds.

    check_reporters(run.recipe.report_to)
    check_model(run.model)
    if run.second_model and run.second_model is not run.model:
        check_model(run.second_model, training=False)
    continued = run.start.continued
    base = run.model.weights.base
    if continued and base and run.spec.adapter:
        home = adapter_folder(continued.path) or continued.path / ASSETS
        check_base_of(home, base)
    if not continued and run.spec.adapter and not run.shape.head_trains:
        _check_turn_tokens(run)
    if run.start.kind == "branch":
        _check_second_model_of_branch(run)
    if run.start.earlier:
        refuse_changes(run.start.earlier.path, run.start.earlier.identity, run.identity)


def _check_turn_tokens(run: Run) -> None:
    """Refuse an adapter that cannot train the embedding and the head, on turn tokens that the model never learnt."""
    tokens = [] if "untrained_turn_tokens" in run.recipe.allow else untrained_tokens(run.model, sampled_ids(run.train))
    if tokens:
        raise UserError(
            f"The data uses {', '.join(tokens)}, whose embeddings look untrained, as in a base model. This adapter "
            "cannot train them, and may never learn to stop. Start from the instruct model, or take a plain LoRA that "
            "also trains embed_tokens and lm_head. If they are trained after all, add --allow untrained_turn_tokens"
        )


def check_disk(run: Run, first_step: int) -> str:
    """Refuse a run whose checkpoints and export would not fit. Returns a line that gives the figures."""
    path = Path(run.recipe.output_dir).expanduser()
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    needed = run.disk_bytes(first_step, len(list_checkpoints(path)))
    free = shutil.disk_usage(existing).free
    figures = f"The run needs {size(needed)} in {path}, which has {size(free)} free."
    if needed > free:
        raise UserError(
            f"{figures} A checkpoint takes {size(run.checkpoint_bytes())}. "
            "Lower save_total_limit, free some space, or choose another output_dir."
        )
    return figures


def check_tokenizer_of(model: Model, datasets: list[Dataset]) -> None:
    """Refuse shards that another tokenizer has packed."""
    for dataset in datasets:
        for manifest in dataset.shards.manifests():
            if not _is_same_tokenizer(model, manifest["tokenizer"]):
                has_same_tokens = manifest["tokenizer"]["fingerprint"] == vocabulary_fingerprint(model.tokenizer)
                how = (
                    "It has the same tokens, but splits text by other rules" if has_same_tokens else "Its tokens differ"
                )
                raise UserError(
                    f"{dataset.shards.location} was packed with the tokenizer of '{manifest['tokenizer']['name']}', "
                    f"and the one in '{model.tokenizer_folder}' is different. {how}. "
                    "Pack the data again with this model's tokenizer."
                )


def _is_same_tokenizer(model: Model, used: dict[str, str]) -> bool:
    tokenizer = model.needed_tokenizer()
    if "rules" in used:
        return used["rules"] == rules_fingerprint(tokenizer)
    # Older shards name only a vocabulary, which the family's class may have added to.
    if used["fingerprint"] == vocabulary_fingerprint(tokenizer):
        return True
    assert model.tokenizer_folder
    return used["fingerprint"] == vocabulary_fingerprint(family_tokenizer(model.tokenizer_folder))


def _refuse_another_run(folder: RunFolder, continued: StoredWork) -> None:
    """Refuse to continue one run in the folder of another, whose metrics and model it would replace."""
    for newest in readable(list_checkpoints(folder.path))[:1]:
        changes = StoredWork.of(newest).identity.changes_to(continued.identity)
        if changes:
            raise UserError(
                f"{folder.path} holds another run than the one that saved {continued.path}:\n{changes}"
                "Choose a new output_dir, so that nothing is overwritten."
            )


def _check_branch(parent: StoredWork, branch: Identity) -> None:
    """Refuse a branch that changes the model or the data, or that has no step left to take."""
    changes = parent.identity.as_branch(branch).changes_to(branch)
    if changes:
        raise UserError(
            f"A branch goes on with the model and the data of {parent.path}, but these differ:\n{changes}"
            "Restore them, or start a new stage from its weights with init_from_checkpoint."
        )
    if branch.updates.steps <= parent.step:
        raise UserError(
            f"{parent.path} is at step {parent.step}, and the branch would end at step {branch.updates.steps}. "
            "max_steps and num_train_epochs count from the start of the first run, so raise them."
        )
    if parent.identity.updates.warmup_steps <= parent.step < branch.updates.warmup_steps:
        log.warning(f"As warmup_steps asks, the branch warms up again, until step {branch.updates.warmup_steps}.")


def _check_stage(parent: Checkpoint, run: Run) -> None:
    """Refuse a stage whose adapter does not match the adapter in its parent's checkpoint."""
    recipe = run.recipe
    if parent.model.adapter and recipe.init_from_checkpoint and not (recipe.lora_r or recipe.init_from_adapter):
        raise UserError(f"{parent.path} holds only an adapter. Give the same lora settings.")
    refuse_other_adapter(parent, run.model.identity)


def _check_second_model_of_branch(run: Run) -> None:
    """If the second model is the starting model, refuse a branch whose starting model is not its parent's."""
    wanted = run.objective.second_model
    continued = run.start.continued
    if not (run.second_model and wanted and continued and continued.identity.weights) or wanted.name:
        return
    if continued.identity.weights.second_models.get(wanted.role) != digest(run.second_model_key):
        fix = "Name that model as reference_name_or_path" if run.recipe.objective == "dpo" else "Start a new stage"
        raise UserError(
            f"The {wanted.role} of a branch is that of its parent, which is not {run.recipe.model_name_or_path}. {fix}."
        )
