"""Blocks marked `sh` and `python` in the docs run as written. Those marked `bash` need a cluster or the network."""

import io
import json
import os
import re
import shlex
import shutil
import sys

import pytest
from ranks import ROOT, Ranks, run
from tiny import book_chats, chat, make_tokenizer, metadata_of, write_jsonl

PAGES = ["data", "training", "checkpoints", "clusters", "sweeps", "evaluation", "traces", "adapters", "context"]
PAGES = ["own-files", *PAGES, "preferences", "rewards", "distillation", "objectives", "generating", "online"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)


def _execute(source):
    exec(source, {})


def test_the_manual_from_a_chat_file_to_a_report(cli, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_dir, "meta-llama/Llama-3.1-8B-Instruct")  # a folder outranks the Hub
    write_jsonl("chats.jsonl", book_chats(6, 2))
    shutil.copytree(model_dir, "Qwen/Qwen3-8B")
    make_tokenizer("qwen3").save_pretrained("Qwen/Qwen3-8B")
    write_jsonl("traces.jsonl", [json.loads(*blocks("traces", "json")) | {"task": task} for task in "abc"])
    header, question = blocks("own-files", "csv")[0].splitlines()
    os.mkdir("stories")
    stories = ["one", "two", "three", "four", "five"]
    for name in stories:
        (tmp_path / f"stories/{name}.txt").write_text(f"The book {name} says that it is true.")
    questions = [question.replace("one.txt,", f"{name}.txt,{number}. ") for name in stories for number in range(2)]
    (tmp_path / "questions.csv").write_text("\n".join([header, *questions]))
    monkeypatch.setattr("sys.stdin", io.StringIO("Who found the ring?\n"))
    os.mkdir("books")
    for name in "abc":
        (tmp_path / f"books/{name}.txt").write_text(f"{name} says that it is true. " * 200)
    shutil.copytree(model_dir, "meta-llama/Llama-3.2-1B-Instruct")
    pair, rollout = (json.loads(*blocks(page, "json")) for page in ("preferences", "rewards"))
    write_jsonl("pairs.jsonl", [pair | {"prompt": f"Tide number {n}?"} for n in range(3)])
    write_jsonl("rollouts.jsonl", [rollout | {"task": task, "reward": n} for task in "abc" for n in (0, 1)])
    write_jsonl("rated.jsonl", [chat(f"Tide {n}?", "At six.", weight=n / 2) for n in range(3)])
    (tmp_path / "my_losses.py").write_text(*blocks("objectives", "python"))
    prompt = json.loads(*blocks("generating", "json"))
    write_jsonl("prompts.jsonl", [prompt | {"expected": n} for n in range(4)])  # a random model hits one digit at times
    (tmp_path / "checks.py").write_text(*blocks("generating", "python"))
    (tmp_path / "tides.py").write_text(*blocks("online", "python"))
    (tmp_path / "located.csv").write_text("\n".join([f"{header},paragraphs", *(f"{row},1" for row in questions)]))
    run(sys.executable, ROOT / "examples/evidence.py", "located.csv", "stories", "evidence.csv")
    monkeypatch.syspath_prepend(tmp_path)
    for block in (block for page in PAGES for block in blocks(page, "sh")):
        for program, *argv in map(shlex.split, block.replace("\\\n", "").splitlines()):
            # What torchrun adds to this is in test_train_command.py.
            cli(*argv if program == "finetune" else ["train", *argv[argv.index("finetune.py") + 1 :]])
    ranking = (tmp_path / "report.html").read_text().partition('id="ranking"')[2].partition("</table>")[0]
    assert "%" in ranking.rpartition("<tr")[2]
    assert (tmp_path / "models/bookclaim/config.json").exists()

    assert metadata_of("runs/agent-traces")["state"] == "finished"
    Ranks(1, _execute, *blocks("adapters", "python")).wait()
    Ranks(1, _execute, *blocks("python", "python")).wait()
    Ranks(1, _execute, "".join(blocks("learner", "python"))).wait()
    assert (tmp_path / "models/mine/adapter_model.safetensors").exists()
    Ranks(1, _execute, *blocks("serving", "python")).wait()
    assert metadata_of("runs/mine")["state"] == "finished"
    (tmp_path / "sweep.yaml").write_text(blocks("sweeps", "yaml")[0].replace("1e20", "1e12"))  # for a tiny model
    assert "batch-16_lr-1e-06" in cli("sweep", "sweep.yaml", "--dry_run")


@pytest.mark.parametrize("page", ["settings", "api"])
def test_a_generated_page_is_current(page):
    generated = run(sys.executable, ROOT / f"scripts/{page}_page.py")
    assert generated == (ROOT / f"docs/{page}.md").read_text(), "run `make docs`"


def test_the_paths_that_the_docs_name_exist():
    for page in ("CONTRIBUTING.md", "docs/architecture.md", "docs/performance.md"):
        for path in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / page).read_text()):
            assert (ROOT / path).exists() or (ROOT / "finetune" / path).exists(), (page, path)


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
