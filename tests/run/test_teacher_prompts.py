"""Under `distill`, the teacher may read another prompt. The oracle runs each side alone, from the user's records."""

import json

import numpy as np
import plain
import pytest
import torch
from online import WORDS
from parity import Gradients, distance, starting_model
from ranks import Ranks, check_each
from tiny import flags, make_model, make_tokenizer, write_jsonl

from finetune import Learner, Trainer, load_recipe
from finetune.data.shards.mixture import open_dataset
from finetune.data.shards.views import as_the_teacher_reads

SYSTEM = {"role": "system", "content": "answer yes or no"}


def text_of(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def with_evidence(folder):
    """Return the settings, and each record as the student's turns, the teacher's turns and the answer."""
    book = text_of(0, 90)
    later = [assistant("yes"), user("is it?"), assistant("it is false")]
    sides = [
        ([user(f"{book}\n\nwhy?")], [user("that is why?")], [assistant("it is true")]),
        ([SYSTEM, user(f"{book}\n\nwho?")], [SYSTEM, user("that is who?")], later),
        ([user(f"{book}\n\nhow?")], [user("a"), assistant("b"), user("how?")], [assistant("so")]),
        ([user(f"{book}\n\nwhen?")], [user(f"{book}\n\nwhen?")], [assistant("now")]),
    ]
    records = [
        {"question": "why?", "answer": "it is true", "Teacher Prompt": "that is why?"},
        {"messages": [SYSTEM, user("who?"), *later], "teacher_prompt": "that is who?"},
        {"question": "how?", "answer": "so", "teacher_prompt": json.dumps(sides[2][1])},
        {"question": "when?", "answer": "now", "teacher_prompt": ""},
    ]
    (folder / "books").mkdir(parents=True)
    (folder / "books/one.txt").write_text(book)
    data = write_jsonl(folder / "data.jsonl", [record | {"document": "one.txt"} for record in records])
    return {"data": str(data), "documents": str(folder / "books")}, sides


def with_document_for_teacher(folder):
    (folder / "books").mkdir(parents=True)
    records = []
    sides = []
    for number in range(4):
        book = text_of(number % 2, 200)
        (folder / f"books/{number % 2}.txt").write_text(book)
        records.append({"document": f"{number % 2}.txt", "question": f"is it {number}?", "answer": "it is true"})
        sides.append(([user(f"is it {number}?")], [user(f"{book}\n\nis it {number}?")], [assistant("it is true")]))
    data = write_jsonl(folder / "data.jsonl", records)
    return {"data": str(data), "documents": str(folder / "books"), "documents_for": "teacher"}, sides


def _answer_log_probs(model, prompt, answer):
    """Return the whole distribution at each token of the assistant's turns among `answer`."""
    tokenizer = make_tokenizer()

    def ids_of(turns, is_prompt):
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_prompt)
        return tokenizer.encode(text.removesuffix("" if is_prompt else "\n"), add_special_tokens=False)

    logits = model(input_ids=torch.tensor([ids_of(prompt + answer, False)])).logits[0]
    spans = [
        (ids_of(prompt + answer[:n], True), ids_of(prompt + answer[: n + 1], False)) for n in range(0, len(answer), 2)
    ]
    return torch.cat([logits[len(before) - 1 : len(after) - 1] for before, after in spans]).log_softmax(-1)


def _equal_the_plain_loop(cases):
    def check(case):
        settings, sides = case
        trainer = Trainer(load_recipe(**settings), [seen := Gradients()])
        trainer.train()
        recipe = trainer.recipe
        student = starting_model(recipe, seen.start)
        teacher = plain.stock_model(recipe.teacher_name_or_path or recipe.model_name_or_path)
        own = torch.cat([_answer_log_probs(student, prompt, answer) for prompt, _, answer in sides])
        taught = torch.cat([_answer_log_probs(teacher, prompt, answer) for _, prompt, answer in sides]).detach()
        loss = (own.exp() * (own - taught)).sum(-1).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        tolerance = 0.08 if recipe.bf16 else 2e-5
        assert recipe.objective == "distill" and loss > 0.01
        assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=tolerance)
        assert distance(seen.steps[0], {name: p.grad for name, p in plain.trained(student).items()})[0] < tolerance

    check_each(cases, check, lambda case: case[0])


def _case(folder, model_dir, make, **changes):
    data, sides = make(folder)
    usual = {"model": str(model_dir), "global_batch_size": 4, "max_steps": 1, "validation_fraction": 0, "workers": 1}
    return data | usual | {"output_dir": str(folder / "run"), "dataloader_num_workers": 0} | changes, sides


def test_distillation_equals_a_plain_loop_that_runs_each_side_alone(tmp_path, model_dir):
    other = str(make_model(tmp_path / "other", seed=1, hidden_size=48))
    cases = [
        _case(tmp_path / "a", model_dir, with_evidence, seq_parallel_size=2),
        _case(tmp_path / "b", model_dir, with_document_for_teacher, lora_r=2, fsdp="full_shard"),
        _case(tmp_path / "c", model_dir, with_evidence, teacher_name_or_path=other, chunk_tokens=40),
        _case(tmp_path / "d", model_dir, with_document_for_teacher, bf16=True),
    ]
    Ranks(2, _equal_the_plain_loop, cases).wait()


def test_the_teacher_reads_each_document_once_and_within_its_context(cli, tmp_path, model_dir, monkeypatch):
    settings, _ = _case(tmp_path, model_dir, with_document_for_teacher)
    work = []
    score = Learner.score
    monkeypatch.setattr(
        Learner, "score", lambda self, step, **more: work.append(step.work) or score(self, step, **more)
    )
    cli("train", *flags(settings))
    assert len(work) == 1 and work[0].computed_tokens < 0.6 * work[0].tokens
    short = make_model(tmp_path / "short", max_position_embeddings=100)
    changes = {"teacher_name_or_path": short, "output_dir": tmp_path / "other"}
    assert "The teacher's longest document" in cli("train", *flags(settings | changes), status=2)


def test_sampled_replies_keep_their_tokens_after_the_teacher_s_prompt(cli, generate, tmp_path, model_dir):
    (line,) = generate([{"messages": [SYSTEM, user("why?")], "teacher_prompt": "that is why?"}])
    cli("pack", "replies.jsonl", "--tokenizer", model_dir, "--max_length", 99, "--output_dir", "data")
    ((ids, mask),) = as_the_teacher_reads(open_dataset("data", tmp_path / "cache")).documents(0)
    wanted = make_tokenizer().apply_chat_template(
        [SYSTEM, user("that is why?")], tokenize=False, add_generation_prompt=True
    )
    assert make_tokenizer().decode(ids[~mask]) == wanted
    assert ids[mask].tolist() == line["input_ids"][line["mask"].index(1) :]
    assert json.loads((tmp_path / "data/manifest.json").read_text())["format_version"] == 4


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "completion": "b"}, "needs teacher_name_or_path"),
        ({"text": "a b", "teacher_prompt": "c"}, "one question and its answer"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "teacher_prompt": "d"}, "one question and its answer"),
        ({"prompt": "a", "completion": "b", "teacher_prompt": [user("c"), assistant("d")]}, "ends in an answer"),
        ({"prompt": "a", "completion": "b", "teacher_prompt": 7}, "a text, or a list of turns"),
        ({"prompt": "a", "completion": "b", "teacher_prompt": "<|im_end|>"}, "would become the real token"),
    ],
)
def test_a_teacher_s_prompt_that_cannot_be_used_is_refused(cli, tmp_path, model_dir, record, cause):
    data = write_jsonl(tmp_path / "data.jsonl", [record])
    argv = "--model", model_dir, "--data", data, "--output_dir", tmp_path / "run", "--objective", "distill"
    assert cause in cli("train", *argv, "--workers", 1, status=2)
