"""`finetune generate --server`: no reply is changed or lost, and no key goes astray."""

import json
import os
import shutil
import threading

import pytest
from fake_server import completion, serving
from ranks import Ranks, _command, until
from tiny import chat, make_adapter, make_tokenizer, write_jsonl

from finetune.support import files
from finetune.support.files import read_lines

TOKENIZER = make_tokenizer()
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
ONE = [{"prompt": "a"}]


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture(autouse=True)
def _no_waits_and_no_keys(monkeypatch):
    monkeypatch.setattr("finetune.sampling.server._BACKOFF", 0)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "FINETUNE_SERVER_KEY"):
        monkeypatch.delenv(name, raising=False)


def test_a_request_sets_every_sampling_field(generate):
    bodies = []
    with serving(lambda _, body: bodies.append(body) or completion("ok")) as url:
        generate(ONE, "--server", url, "--stop", "##")
    neutral = {"repetition_penalty": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert bodies[0].items() >= (neutral | {"top_k": -1, "min_p": 0, "top_p": 1, "n": 1, "stop": ["##"]}).items()


@pytest.mark.parametrize(
    ("answer", "text", "ids", "finish_reason"),
    [
        (completion("It is 42", ids_of("It is 42")), "It is 42", ids_of("It is 42"), "stop"),
        (completion("It is 42", [*ids_of("It is 42"), END]), "It is 42", [*ids_of("It is 42"), END], "stop"),
        (completion("It is", ids_of("It is"), finish_reason="length"), "It is", ids_of("It is"), "length"),
        (completion("a", ids_of("a##")), "a##", ids_of("a##"), "stop"),
        (completion("a##b", ids_of("a##b"), finish_reason="length"), "a##", ids_of("a##"), "stop"),
        (completion("yes<|im_end|>no", finish_reason="length"), "yes", None, "stop"),
        (completion("yes", ids_of("yes"), [None], usage={"prompt_tokens": None}), "yes", None, "stop"),
    ],
)
def test_a_reply_keeps_all_of_its_text(generate, answer, text, ids, finish_reason):
    with serving(lambda *_: answer) as url:
        (line,) = generate(ONE, "--server", url, "--stop", "##")
    assert (line["messages"][-1]["content"], line["finish_reason"]) == (text, finish_reason)
    assert (line["input_ids"][-sum(line["mask"]) :] if "mask" in line else None) == ids


@pytest.mark.parametrize(
    ("answer", "message", "tries"),
    [
        (completion("half", finish_reason="abort"), "finish_reason abort", 6),
        (completion("half", finish_reason="content_filter"), "finish_reason content_filter", 6),
        (completion("half", finish_reason=None), "finish_reason None", 6),
        (completion(None), "has no text", 6),
        ((200, b'{"choices": [{"te'), "cut short", 6),
        ((200, {"error": "the engine is dead"}), "the engine is dead", 1),
        (completion("a", [-1]), "another text", 1),
    ],
)
def test_an_unfinished_reply_is_asked_again_and_never_written(generate, tmp_path, answer, message, tries):
    asked = []
    with serving(lambda *_: asked.append(1) or answer) as url:
        assert message in generate(ONE, "--server", url, status=2)
    assert len(asked) == tries and not (tmp_path / "replies.jsonl").exists()


def test_a_refused_prompt_is_named_and_costs_no_other_reply(generate):
    asked = []

    def answer(_, body):
        asked.append(TOKENIZER.decode(body["prompt"]))
        return (400, {"error": "too long"}) if "bad" in asked[-1] else completion("ok")

    records = [{"prompt": text} for text in ("a", "bad", "c")]
    with serving(answer) as url:
        said = generate(records, "--server", url, status=2)
        assert "prompts.jsonl, line 2: 400" in said and "--skip_bad" in said
        assert [line["prompt_index"] for line in generate(records, "--server", url, "--skip_bad")] == [0, 2]
    assert len(asked) == 4


def test_a_slow_reply_holds_back_no_other_and_a_failure_ends_the_command_at_once(model_dir, tmp_path):
    released = threading.Event()
    others_are_stored = threading.Event()

    def answer(_, body):
        text = TOKENIZER.decode(body["prompt"])
        if "00" in text:
            released.wait(120)
        if "19" in text:
            others_are_stored.wait(120)
            return 401, {}
        return completion("ok")

    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{number:02}"} for number in range(20)])
    with serving(answer) as url:
        argv = ["generate", model_dir, "--data", data, "--output", tmp_path / "b.jsonl", "--server", url]
        command = Ranks(1, _command, list(map(str, argv)))
        until(lambda: sum(len(read_lines(path)) for path in tmp_path.glob(".b.jsonl.parts/*.jsonl")) == 18)
        others_are_stored.set()
        assert command.wait(ok=False, timeout=100).codes == [2]
        released.set()


def test_a_journal_has_no_limit_and_belongs_to_one_model(cli, model_dir, tmp_path, monkeypatch):
    model = shutil.copytree(model_dir, tmp_path / "model")
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "bad"}])
    words = ["old"]

    def answer(_, body):
        is_refused = words == ["old"] and "bad" in TOKENIZER.decode(body["prompt"])
        return (400, {}) if is_refused else completion(words[0])

    def texts(url, output, change):
        argv = "generate", model, "--data", data, "--output", tmp_path / output, "--server", url, "--server_model", "m"
        words[:] = ["old"]
        cli(*argv, status=2)
        words[:] = ["new"]
        change()
        cli(*argv)
        return [json.loads(line)["messages"][-1]["content"] for line in (tmp_path / output).read_text().splitlines()]

    with serving(answer) as url:
        assert texts(url, "b.jsonl", lambda: monkeypatch.setattr(files.read_lines, "__defaults__", (1,))) == [
            "old",
            "new",
        ]
        assert texts(url, "c.jsonl", lambda: os.utime(model / "model.safetensors", (1, 1))) == ["new", "new"]


def test_only_a_key_that_was_set_for_this_server_is_sent(generate, tmp_path, monkeypatch):
    sent, proxied = [], []
    (tmp_path / "netrc").write_text("default login me password dummy-password\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-of-another-service")
    with (
        serving(lambda request, _: sent.append(request.headers["Authorization"]) or completion("ok")) as url,
        serving(lambda *_: proxied.append(1) or completion("ok")) as proxy,
    ):
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        generate(ONE, "--server", url)
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        generate(ONE, "--server", url, "--overwrite")
        monkeypatch.setenv("FINETUNE_SERVER_KEY", "dummy-own-key")
        generate(ONE, "--server", url, "--overwrite")
        monkeypatch.setenv("FINETUNE_SERVER_KEY", "dummy-first\ndummy-second")
        assert "dummy" not in generate(ONE, "--server", url, "--overwrite", status=2)
        monkeypatch.delenv("FINETUNE_SERVER_KEY")
    assert sent == [None, "Bearer dummy-key-of-another-service", "Bearer dummy-own-key"] and not proxied
    with serving(lambda request, _: (401, {"error": request.path})) as url:
        assert "dummy" not in generate(ONE, "--server", f"{url}?key=dummy-in-query", "--overwrite", status=2)


def test_an_adapter_that_the_server_does_not_list_is_refused(cli, model_dir, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model_dir)
    TOKENIZER.save_pretrained(adapter)
    argv = "generate", adapter, "--data", write_jsonl(tmp_path / "a.jsonl", ONE), "--output", tmp_path / "b.jsonl"
    with serving(lambda *_: completion("ok"), models=["base"]) as url:
        assert "its base model might answer" in cli(*argv, "--server", url, status=2)
        cli(*argv, "--server", url, "--server_model", "base:adapter")


def test_a_line_with_only_text_trains_only_its_new_reply(generate):
    record = {"messages": [*chat("a", "earlier")["messages"], {"role": "user", "content": "b"}], "reward": 1}
    with serving(lambda *_: completion("ok")) as url:
        (line,) = generate([record], "--server", url)
    assert [turn.get("weight") for turn in line["messages"]] == [None, 0, None, None]
    assert "reward" not in line and line["reference_reward"] == 1


def test_a_server_is_retried_a_few_times_and_its_key_is_never_recorded(generate, tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_SERVER_KEY", "sk-dummy-123")
    monkeypatch.setattr("finetune.sampling.server._BACKOFF", 0)
    ids, seen, failures = [*make_tokenizer().encode("yes", add_special_tokens=False), 3], [], 2

    def answer(request, body):
        seen.append((request.path, request.headers["Authorization"], body["temperature"]))
        if len(seen) <= failures:
            return 503, {"error": request.headers["Authorization"]}
        logprobs = {"token_logprobs": [-0.5] * (len(ids) + 1)}
        return 200, {
            "choices": [{"text": "yes.", "finish_reason": "length", "token_ids": [*ids, dot], "logprobs": logprobs}]
        }

    dot = make_tokenizer().convert_tokens_to_ids(".")
    with serving(answer) as url:
        (line,) = generate([{"prompt": "a"}], "--server", url)
        assert seen == [("/v1/completions", "Bearer sk-dummy-123", 1.0)] * 3
        assert (line["input_ids"][-len(ids) :], line["finish_reason"]) == (ids, "stop")  # it ran past the turn's end
        seen, failures = [], 99
        said = generate([{"prompt": "a"}], "--server", url, output="none.jsonl", status=2)
        assert len(seen) == 6 and "503" in said and "sk-dummy" not in said
        failures, dot = 0, 50
        assert "another text" in generate([{"prompt": "a"}], "--server", url, output="none.jsonl", status=2)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sk-dummy" in path.read_bytes()]


def test_eval_judges_the_replies_of_a_server(cli, model_dir, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("is it?", "yes"), chat("is it not?", "no")])
    bodies = []
    with serving(lambda _, body: bodies.append(body) or completion("Yes")) as url:
        words = "eval", model_dir, "--data", data, "--server", url, "--output_dir", tmp_path / "eval"
        figures = json.loads(cli(*words, "--server_model", "mine", "--json"))["model"]
        assert "50.0% of 2" in cli(*words)
        assert "no losses" in cli(*words, "--loss_only", status=2)
    assert (figures["accuracy"], figures["loss"], figures["weights"]) == (0.5, None, f"mine on {url}")
    assert (bodies[0]["temperature"], bodies[0]["model"]) == (0, "mine")
