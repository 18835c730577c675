"""The Learner equals a plain loop under any loss, on any layout."""

import json
import runpy
import sys

import numpy as np
import plain
import pytest
import torch
from families import make_family
from parity import FP32, LEVELS, distance, small_tiles, whole
from ranks import ROOT, Ranks, check_each
from tiny import awkward_rows, book_chats, flags, make_model, tree_rows, weights_of, write_jsonl

from finetune import Learner, UserError
from finetune.engine.dither import dithered
from finetune.support.errors import RunError


def examples_of(rows):
    return [{"input_ids": ids.tolist(), "mask": mask.tolist()} for row in rows for ids, mask in row]


def coupled(log_probs):
    """Every example's gradient depends on all the others."""
    sums = torch.stack([each.sum() / (1 + len(each)) for each in log_probs])
    return sums.logsumexp(0) * torch.cat(log_probs).var() - sums[0]


def mean(log_probs):
    return -torch.cat(log_probs).mean()


def _equals_the_plain_loop(cases):
    small_tiles()

    def check(each):
        model, rows, settings = each
        learner, stock = Learner(model, adam_epsilon=1e-4, weight_decay=0.1, **settings), plain.stock_model(model)
        examples, parameters = examples_of(rows), plain.trained(stock)
        groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in parameters.values()]
        optimizer = torch.optim.AdamW(groups, 3e-3, eps=1e-4)
        for _ in range(2):
            wanted = [plain.log_probabilities(stock, each["input_ids"], each["mask"]) for each in examples]
            torch.testing.assert_close(learner.forward(examples), wanted, rtol=1e-4, atol=1e-4)
            losses = coupled(wanted), mean(wanted[1:])
            found = learner.forward_backward(examples, coupled), learner.forward_backward(examples[1:])
            assert found == pytest.approx([loss.item() for loss in losses], rel=1e-4), settings
            sum(losses).backward()
            gradient = whole({name: p.grad for name, p in learner.model.named_parameters()})
            assert distance(gradient, {name: p.grad for name, p in parameters.items()})[0] < 2 * FP32, settings
            norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
            assert learner.optim_step(3e-3) == pytest.approx(norm.item(), rel=1e-4)
            optimizer.step()
            optimizer.zero_grad()

    check_each(cases, check, describe=lambda each: each[2])  # Every rank has the same figures, so all fail together.


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_loss_that_couples_examples_is_exact(tmp_path, model_dir, ranks):
    window, cases = make_family(tmp_path / "gemma", "gemma3_text"), []
    for seed in range(3):
        settings = {"seq_parallel_size": ranks if seed % 2 else 1, "fsdp": "full_shard" if seed else ""}
        settings |= {
            "memory_level": ["auto", *LEVELS][seed + ranks - 1],
            "per_device_max_tokens": [None, 150, 300][seed],
            "chunk_tokens": 90 if seed == ranks else None,
        }
        cases.append((window if seed == 2 else model_dir, (awkward_rows if seed else tree_rows)(seed, 6), settings))
    Ranks(ranks, _equals_the_plain_loop, cases).wait()


def _steps(model, folder, settings, steps):
    learner = Learner(model, **settings)
    if (folder / "state").exists():
        learner.load_state(folder / "state")
    while learner.step < steps:
        learner.forward_backward(examples_of(tree_rows(learner.step, 4)))
        learner.optim_step(3e-3)
        learner.save_state(folder / "state")
    learner.save_model(folder / "model")


@pytest.mark.parametrize("more", [{}, {"lora_r": 2}])
def test_a_state_resumes_on_another_layout_and_is_a_checkpoint(cli, model_dir, settings, tmp_path, more):
    own, parts = {"adam_epsilon": 1e-4, **more}, tmp_path / "parts"
    _steps(model_dir, tmp_path / "whole", own, 3)
    Ranks(2, _steps, model_dir, parts, own | {"fsdp": "full_shard", "seq_parallel_size": 2}, 2).wait()
    _steps(model_dir, parts, own, 3)
    torch.testing.assert_close(weights_of(parts / "model"), weights_of(tmp_path / "whole/model"), rtol=0, atol=1e-5)
    assert sorted(path.name for path in parts.iterdir()) == ["model", "state"]
    cli("export", parts / "state", "--output_dir", tmp_path / "exported")
    torch.testing.assert_close(weights_of(tmp_path / "exported"), weights_of(parts / "model"), rtol=0, atol=0)
    assert "a Learner's" in cli("train", *flags(settings | more), "--branch_from_checkpoint", parts / "state", status=2)
    cli("train", *flags(settings | more | {"init_from_checkpoint": parts / "state", "max_steps": 1}))
    with pytest.raises(UserError, match="is of another model"):
        Learner(model_dir, lora_r=3).load_state(parts / "state")


def test_mistakes_are_named_and_lose_nothing(model_dir, tmp_path):
    with pytest.raises(UserError, match="max_steps does nothing in a Learner"):
        Learner(model_dir, max_steps=3)
    learner, good = Learner(model_dir), {"input_ids": torch.tensor([5, 6, 7]), "labels": np.array([-100, 6, 7])}
    for bad, message in [
        ([5, 6], "should be a mapping"),
        ({"input_ids": [5, 999]}, "beyond the model's vocabulary"),
        ({"input_ids": [5, 6], "mask": [1]}, "has 1 entries"),
        ({"input_ids": [5, 6], "response_mask": [0, 1]}, "may say which tokens are targets"),
    ]:
        with pytest.raises(UserError, match=f"Example 1: .*{message}"):
            learner.forward([good, bad])
    assert [len(each) for each in learner.forward([{"input_ids": [5, 6], "mask": [0, 0]}, good])] == [0, 2]
    with pytest.raises(UserError, match="one number"):
        learner.forward_backward([good], lambda log_probs: log_probs[0])
    before = learner.forward([good])
    learner.forward_backward([good], lambda log_probs: log_probs[0].sum() / 0)
    with pytest.raises(UserError, match="Call optim_step before"):
        learner.save_state(tmp_path / "state")
    with pytest.raises(RunError, match="not applied"):
        learner.optim_step(1.0)
    assert torch.equal(learner.forward([good])[0], before[0]) and learner.step == 0
    (tmp_path / "notes.txt").write_text("mine")
    for save, folder in ((learner.save_state, tmp_path), (learner.save_model, model_dir)):
        with pytest.raises(UserError, match="Choose another folder"):
            save(folder)


def _with_examples_of_their_own(model):
    learner = Learner(model)
    with pytest.raises(UserError, match="ranks gave different examples"):
        learner.forward([{"input_ids": [5, 6, 7 + learner.rank]}])


def test_ranks_must_give_the_same_examples(model_dir):
    Ranks(2, _with_examples_of_their_own, model_dir).wait()


def _dithering(model, folder):
    learner = Learner(model, bf16=True, fsdp="full_shard")
    head = learner.model.lm_head.weight.detach().to_local()
    head.fill_(1 + 2**-10)[:, 0] = 0  # an eighth of the way to the next bf16
    before = whole(dict(learner.model.named_parameters()))
    with dithered(learner._engine, offloaded=False):
        seen = {name: x.bfloat16().float() for name, x in whole(dict(learner.model.named_parameters())).items()}
    torch.testing.assert_close(whole(dict(learner.model.named_parameters())), before, rtol=0, atol=0)
    assert torch.equal(seen["model.embed_tokens.weight"], before["model.embed_tokens.weight"])
    assert not seen["lm_head.weight"][:, 0].any()
    assert seen["lm_head.weight"][:, 1:].mean().item() - 1 == pytest.approx(2**-10, rel=0.1)
    torch.save(seen, folder / f"{learner.world.size}.pt")


def test_in_bf16_the_model_computes_with_updates_that_the_nearest_value_would_lose(tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    for ranks in (1, 2):
        Ranks(ranks, _dithering, model, tmp_path).wait()
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), torch.load(tmp_path / "2.pt"), rtol=0, atol=0)


def _example(name, *argv):
    sys.argv = [name, *map(str, argv)]
    runpy.run_path(str(ROOT / "examples" / name))


def test_the_on_policy_example(model_dir, tmp_path):
    said = Ranks(1, _example, "on_policy.py", model_dir, tmp_path, "--steps", 1).wait().output()
    assert "the reward went from" in said and (tmp_path / "adapter_model.safetensors").exists()


def test_the_supervised_example(model_dir, tmp_path):
    argv = "supervised.py", model_dir, write_jsonl(tmp_path / "chats.jsonl", book_chats()), tmp_path / "loop"
    assert Ranks(2, _example, *argv).wait().output().count("step ") == 2
    assert distance(weights_of(tmp_path / "loop/model"), weights_of(model_dir))[0] > 1e-5
    assert "step " not in Ranks(1, _example, *argv).wait().output()


def _evaluate(argv):
    from finetune.cli import main

    return main(list(map(str, argv)))


def test_eval_shards_the_model_and_the_row(cli, model_dir, tmp_path):
    argv = ["eval", model_dir, "--data", write_jsonl(tmp_path / "chats.jsonl", book_chats(2, 2)), "--output_dir"]
    wanted = json.loads(cli(*argv, tmp_path / "one", "--max_new_tokens", 1, "--json"))["model"]
    Ranks(2, _evaluate, [*argv, tmp_path / "two", "--fsdp", "full_shard", "--seq_parallel_size", 2]).wait()
    found = json.loads((tmp_path / "two/summary.json").read_text())["model"]
    assert found["loss"] == pytest.approx(wanted["loss"], rel=1e-5) and found["accuracy"] is None


@pytest.mark.parametrize("fsdp", ["", "full_shard", "shard_grad_op"])
def test_an_exception_in_a_loss_changes_no_later_figure(model_dir, fsdp):
    examples = examples_of(tree_rows(0, 4))

    def failing(log_probs):
        raise ValueError("a slip in the loss")

    def figures(fails):
        learner = Learner(model_dir, fsdp=fsdp, bf16=True)
        found = []
        for _ in range(3):
            found.append(learner.forward_backward(examples))
            if fails:
                with pytest.raises(ValueError, match="a slip"):
                    learner.forward_backward(examples, failing)
            found.append(learner.optim_step(0.01))
        return found

    assert figures(fails=True) == figures(fails=False)


def test_calls_of_generate_are_independent_and_repeat_after_a_resume(model_dir, tmp_path):
    def draw(learner, **options):
        return tuple(learner.generate("Hi?", max_new_tokens=4, **options)[0]["input_ids"])

    learner = Learner(model_dir)
    first = draw(learner)
    learner.save_state(tmp_path / "state")
    later = [draw(learner) for _ in range(5)]
    assert len({first, *later}) == 6 and draw(learner, seed=1) == draw(learner, seed=1)
    resumed = Learner(model_dir)
    resumed.load_state(tmp_path / "state")
    assert [draw(resumed) for _ in range(5)] == later
    with pytest.raises(UserError, match="whole number from 0"):
        draw(learner, seed=-1)


@pytest.mark.parametrize("prompt", ["Hi?", {"prompt": "Hi?"}, [{"role": "user", "content": "Hi?"}], [5, 6, 7]])
def test_a_lone_prompt_is_one_prompt(model_dir, prompt):
    learner = Learner(model_dir)
    assert learner.generate(prompt, 1, 2, temperature=0) == learner.generate([prompt], 1, 2, temperature=0)


def test_fields_are_read_or_refused_as_by_pack(model_dir):
    learner = Learner(model_dir)
    example = {"input_ids": [1, 2, 3, 4]}
    assert len(learner.forward([example | {"Labels": [-100, -100, -100, 4]}])[0]) == 1
    for field in ({"weights": [0, 0, 0, 1]}, {"loss_weights": torch.zeros(4)}, {"advantage": -1}, {"reward": 0}):
        with pytest.raises(UserError, match="the plain loss would pass it over"):
            learner.forward_backward([example | field])
        learner.forward_backward([example | field], mean)


def _with_slips_on_one_rank(model, folder):
    learner = Learner(model)
    examples = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 8, 9]}]
    with pytest.raises(UserError, match="computed different losses"):
        learner.forward_backward(examples, lambda log_probs: (1 + learner.rank) * log_probs[0].sum())
    learner.forward_backward(examples)
    with pytest.raises(UserError, match="different rates to optim_step"):
        learner.optim_step(1e-3 * (1 + learner.rank))
    with pytest.raises(UserError, match="Rank 0 called save_model while rank 1 called forward"):
        learner.forward(examples) if learner.rank else learner.save_model(folder)
    assert learner.optim_step(1e-3) > 0


def test_ranks_must_give_the_same_loss_rate_and_calls(model_dir, tmp_path):
    Ranks(2, _with_slips_on_one_rank, model_dir, tmp_path).wait()
