"""A result, converted and served by real llama.cpp, has the run's tokens, validation loss and stop ids.

It needs `llama-server` on the PATH, sentencepiece, and LLAMA_CPP set to llama.cpp's source, which has the converters.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from ranks import run, until
from tiny import SMOL, TEMPLATES, chat, flags, make_model, metrics_of, write_jsonl
from tokenizers import normalizers
from transformers import AutoTokenizer

from finetune.data.shards.mixture import open_dataset
from finetune.support.files import read_lines
from finetune.support.hub import fetch

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-server") and (SOURCE / "convert_hf_to_gguf.py").exists()), reason="needs llama.cpp"
)
RECORD = chat("Put these in order:\n\n1. the book\n2. the answer", "The book, then the answer.")


def _sentencepiece_model(folder):
    """A tiny Mistral, whose pieces merge by their scores."""
    make_model(folder, "mistral", vocab_size=400, hidden_size=64, head_dim=16, bos_token_id=1, eos_token_id=2)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(Path(__file__).read_text().splitlines()), model_prefix=str(folder / "tokenizer"),
        model_type="bpe", vocab_size=400, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    named = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    backend = (
        tokenizer.backend_tokenizer
    )  # as in the published files: a space before the text, and after a special token
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.save(str(folder / "tokenizer.json"))
    shutil.copy(TEMPLATES / "mistral.jinja", folder / "chat_template.jinja")
    return folder


def _converted(folder, script="convert_hf_to_gguf.py", *more):
    run(sys.executable, SOURCE / script, folder, "--outtype", "f32", "--outfile", folder / "model.gguf", *more)
    return folder / "model.gguf"


@contextlib.contextmanager
def _serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", port, "-c", 512, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--jinja"]

    def ask(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            return ask("tokenize", content="a")

    server = subprocess.Popen(["llama-server", *map(str, (*arguments, *options))])
    try:
        until(is_up)
        ask.url = f"http://127.0.0.1:{port}"
        yield ask
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize(("kind", "more"), [(SMOL, {}), ("pieces", {}), ("pieces", {"lora_r": 16, "use_rslora": True})])
def test_llama_cpp_serves_the_validated_model(cli, tmp_path, kind, more):
    base = fetch(SMOL, weights=True) if kind == SMOL else _sentencepiece_model(tmp_path / "base")
    data, folder = tmp_path / "data", tmp_path / "run"
    cli(
        "pack",
        write_jsonl(tmp_path / "a.jsonl", [RECORD]),
        "--tokenizer",
        base,
        "--max_length",
        256,
        "--output_dir",
        data,
    )
    settings = {"model_name_or_path": base, "tokenized_mds_train": data, "tokenized_mds_validation": data, **more}
    settings |= {"output_dir": folder, "max_steps": 2, "save_steps": 0, "lr_scheduler_type": "constant"}
    cli("train", *flags(settings | {"learning_rate": 1e-5 if kind == SMOL else 1e-3}))
    ((ids, mask),) = open_dataset(str(data), tmp_path).documents(0)
    ids, first = ids.tolist(), int(mask.argmax())

    model = ["-m", _converted(base if more else folder)]
    adapter = ["--lora", _converted(folder, "convert_lora_to_gguf.py", "--base", base)] if more else []
    with _serving(*model, *adapter) as ask:
        prompt = ask("apply-template", messages=RECORD["messages"][:1])["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ids[:first]
        forced = [
            ask("completion", prompt=ids[:at], n_predict=1, n_probs=1, logit_bias=[[ids[at], 1000]])
            for at in mask.nonzero()[0].tolist()
        ]
    losses = [-reply["completion_probabilities"][0]["logprob"] for reply in forced]
    assert sum(losses) / len(losses) == pytest.approx(metrics_of(folder)[-1]["eval_loss"], rel=1e-3)
    assert forced[-1]["stop_type"] == "eos"


def test_generate_through_llama_cpp(cli, tmp_path):
    model = Path(shutil.copytree(fetch(SMOL, weights=True), tmp_path / "model"))
    prompts = [{"prompt": "What is the capital of France?"}, {"prompt": "Name three rivers."}]
    argv = "generate", model, "--data", write_jsonl(tmp_path / "a.jsonl", prompts), "--max_new_tokens", 12
    cli(*argv, "--output", tmp_path / "ours.jsonl", "--temperature", 0)
    with _serving("-m", _converted(model)) as ask:
        cli(*argv, "--output", tmp_path / "theirs.jsonl", "--temperature", 0, "--server", ask.url)
        for name in "bc":
            cli(*argv, "--output", tmp_path / f"{name}.jsonl", "--num_generations", 3, "--server", f"{ask.url}/v1")
    ours, theirs, b, c = (read_lines(tmp_path / f"{name}.jsonl") for name in ("ours", "theirs", "b", "c"))
    assert {line["finish_reason"] for line in theirs} == {"stop", "length"}
    for own, served in zip(ours, theirs, strict=True):
        assert served.pop("logprobs") == pytest.approx(own.pop("logprobs"), abs=2e-2) and served == own
    texts = [[line["messages"][-1]["content"] for line in lines] for lines in (b, c)]
    assert texts[0] == texts[1] and len(set(texts[0])) > 2
