"""Features that pass alone fail in pairs. Each seeded draw equals the plain loop, or is refused before weights load.

A draw packs a file, trains on one layout, is killed, resumes on another, and is loaded by transformers or PEFT.
DRAWS=500 runs more of them, and -s prints how they ended.
"""

import contextlib
import functools
import io
import json
import os
import re
import signal
import traceback
from collections import Counter

import plain
import pytest
import quantized_models
import torch
import torch.distributed as dist
from draws import PUBLISHED, make_draw
from families import EVEN_EXPERTS, TABLE, make_family
from parity import FP32, Gradients, _exported, distance, small_tiles, starting_model
from plain_objectives import KINDS
from planning import assert_planned_as_trained
from ranks import ROOT, Ranks
from stand_ins import use_flash_attn

from finetune import Trainer, UserError, cli, load_recipe

DRAWS, PER_LAUNCH = int(os.environ.get("DRAWS", 4)), 4
RANKS = [(1, 2), (2, 3), (2, 1), (3, 2), (4, 2), (2, 4), (2, 2), (1, 4)]  # before the kill, and after it
# What a refusal says, and the words of the page that lists it.
REFUSALS = {
    "Ring attention cannot run": ("models", "A ring is allowed only"),
    "tensor_parallel_size 2 is refused": ("memory", "is refused, with the sizes that work"),
    "expert_parallel_size 2 is refused": ("memory", "must divide their number"),
    "In no group do the rewards differ": ("rewards", "in which no group's rewards differ is refused"),
    "the adapter's marker": ("adapters", "lacks the marker or has targets before it"),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def make(kind, precision="float32"):
        """The folder that is trained, and one with the same weights in fp32."""
        folder, even = (
            tmp_path_factory.mktemp(kind),
            EVEN_EXPERTS.get(kind, {}) if "vision" not in TABLE[kind].has else {},
        )
        if precision in PUBLISHED:
            return folder / "published", getattr(quantized_models, precision)(folder)
        model = make_family(folder / "model", kind, **even)
        if precision == "bfloat16":
            plain.stock_model(model).bfloat16().save_pretrained(model)
        return model, quantized_models.dequantized(model, folder / "plain") if precision == "nf4" else model

    return make


def _loss(recipe, model, other, rows, shares):
    """`rows` has each one's dataset and documents."""
    if recipe.objective in KINDS:
        documents, seen = [], Counter()
        for ids, mask, columns in (document for _, row in rows for document in row):
            seen[ids.tobytes()] += 1  # a pair that comes twice counts twice
            documents.append((ids, mask, None, columns | {"pair": (columns.get("pair"), seen[ids.tobytes()])}))
        return KINDS[recipe.objective][1](recipe, model, other, documents)[0]
    bare = [[document[:2] for document in row] for _, row in rows]
    if recipe.objective == "selective":
        return plain.selected_loss(model, other, bare, recipe)
    sums = [(dataset, *plain.row_loss(model, row)) for (dataset, _), row in zip(rows, bare, strict=True)]
    if not recipe.token_scaled_loss:
        return sum(total / count for _, total, count in sums) / len(sums)
    parts = [[x for x in sums if x[0] == n] for n in (0, 1)] if shares else [sums]
    means = [sum(total for _, total, _ in part) / sum(count for *_, count in part) for part in parts]
    return sum(share * mean for share, mean in zip(shares or [1], means, strict=True))


def _compare(trainer, draw, plain_base, seen):
    """At the same weights: the plain loop's AdamW steps on our gradients."""
    job, recipe = trainer._run, trainer.recipe.model_copy(update={"model_name_or_path": str(plain_base)})

    def documents(dataset, row):
        found = [
            (ids, mask, *draw.documents[ids.astype("int32").tobytes()])
            for ids, mask in job.train[dataset].documents(row)
        ]
        assert all((mask == wanted).all() for _, mask, wanted, _ in found), "the targets"
        return [(ids, mask, columns) for ids, _, mask, columns in found]

    packed = [x for n, dataset in enumerate(job.train) for row in range(len(dataset.shards)) for x in documents(n, row)]
    assert len(packed) == len(draw.documents), "the documents"
    model, named = starting_model(recipe, seen.start), [*recipe.other_models.values()]
    other = (
        plain.stock_model(*named) if named else starting_model(recipe, {k: x.clone() for k, x in seen.start.items()})
    )
    parameters, gradients = plain.trained(model), iter(seen.steps)
    optimizer = torch.optim.AdamW(parameters.values(), recipe.learning_rate, eps=recipe.adam_epsilon, weight_decay=0)
    assert len(trainer.state.log_history) == 2
    for step, line in enumerate(trainer.state.log_history):
        rows = [(dataset, documents(dataset, row)) for dataset, row in job.order.rows(step)]
        loss = _loss(recipe, model, other, rows, [0.7, 0.3] if recipe.mixture_unit == "targets" else None)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5), ("the loss", step, line["loss"], loss)
        loss.backward()
        wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items()}
        if any(gradient.any() for gradient in wanted.values()):
            found = next(gradients)
            error = distance(found, wanted)[0]
            assert error < FP32 * (2 if recipe.objective in KINDS else 1), ("the gradient", step, error)
            for name, gradient in found.items():
                parameters[name].grad = gradient
            optimizer.step()
        optimizer.zero_grad()
    if draw.precision == "nf4":  # the run leaves the base that it saw
        recipe = recipe.model_copy(update={"model_name_or_path": f"{recipe.output_dir}/base"})
    with torch.no_grad():
        served, trained = (plain.log_probabilities(x, *packed[0][:2]) for x in (_exported(recipe), model))
    torch.testing.assert_close(served, trained, rtol=0, atol=2e-4)


class Kill(Gradients):
    """After the second step, and before its save."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1 and dist.get_rank() == 0:
            self.save(self.folder)
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def _note_refusal(draw, message):
    reason = next((reason for reason in REFUSALS if reason in message), None)
    (draw.folder / "outcome").write_text(f"refused: {reason}" if reason else f"seed {draw.seed} differs: {message}")


def _trainer(draw, attempt, callback):
    """None if it is refused."""
    print(draw.seed, draw.family, draw.precision, draw.settings, draw.layouts[attempt], flush=True)
    try:
        trainer = Trainer(load_recipe(**draw.settings, **draw.layouts[attempt]), [callback])
    except UserError as error:
        return _note_refusal(draw, str(error))
    assert_planned_as_trained(trainer, **draw.settings, **draw.layouts[attempt])
    return trainer


def _killed(draw):
    small_tiles()
    use_flash_attn()
    (kill := Kill()).folder = draw.folder
    if trainer := _trainer(draw, 0, kill):
        trainer.train()


def _resumed(draws):
    small_tiles()
    use_flash_attn()
    for draw, plain_base in draws:
        if trainer := _trainer(draw, 1, seen := Gradients()):
            trainer.train()
            if trainer.is_world_process_zero():
                try:
                    _compare(trainer, draw, plain_base, seen.after(draw.folder))
                    (draw.folder / "outcome").write_text("equal")
                except Exception:  # the launch's other draws still get their turn
                    (draw.folder / "outcome").write_text(f"seed {draw.seed} differs: {traceback.format_exc(-2)}")


@pytest.mark.parametrize("launch", range(-(-DRAWS // PER_LAUNCH)))
def test_random_combinations(tmp_path, models, launch):
    ranks, seeds, going = RANKS[launch % len(RANKS)], range(DRAWS)[launch * PER_LAUNCH :][:PER_LAUNCH], []
    for draw in (make_draw(seed, tmp_path, ranks) for seed in seeds):
        model, plain_base = models(draw.family, draw.precision)
        other = draw.teacher and str(models(draw.teacher)[0])
        draw.settings = {key: other if x == "other" else x for key, x in draw.settings.items()}
        draw.settings["model_name_or_path"] = model
        with contextlib.redirect_stderr(said := io.StringIO()):
            failed = any(
                cli.main(["pack", *map(str, argv), "--tokenizer", str(model), "--workers", "1"]) for argv in draw.packs
            )
        if failed:
            _note_refusal(draw, said.getvalue())
            continue
        first = Ranks(ranks[0], _killed, draw).wait(ok=False)
        if not (draw.folder / "outcome").exists():
            assert -signal.SIGKILL in first.codes, first.output()
            going.append((draw, plain_base))
    Ranks(ranks[1], _resumed, going).wait()
    outcomes = Counter(path.read_text() for path in tmp_path.glob("*/outcome"))
    print("outcomes:", json.dumps(outcomes))
    assert not [outcome for outcome in outcomes if " differs: " in outcome] and outcomes.total() == len(seeds)
    assert outcomes["equal"], "every draw of this launch was refused, so nothing was compared"


def test_the_docs_list_each_refusal():
    for page, words in REFUSALS.values():
        assert words in re.sub(r"\s+", " ", (ROOT / "docs" / f"{page}.md").read_text())
