"""Recipes, from files and from flags."""

import pytest

from finetune import Recipe, UserError, load_recipe
from finetune.cli.queueing import JobFlags
from finetune.cli.schema import Parser
from finetune.cli.train import make_parser
from finetune.cluster.sweeps import load_sweep
from finetune.config.files import SHIPPED, dump_recipe
from finetune.config.layout import resolve_layout
from finetune.run.schedule import Schedule


def recipe_from_flags(argv):
    return make_parser().parse(argv).load_recipe()


def test_shipped_recipes():
    recipes = {path.stem: load_recipe(path.name) for path in SHIPPED.glob("*.yaml")}
    assert {
        name: (r.global_batch_size, r.prefix_group_size, r.learning_rate, r.max_steps) for name, r in recipes.items()
    } == {
        "bookclaim": (2, 1, 1e-6, -1),
        "bookclaim-fast": (16, 8, 1e-6, -1),
        "bookclaim-lora": (16, 8, 1e-4, -1),
        "bookclaim-qlora": (16, 8, 1e-4, -1),
        "bookclaim-alora": (16, 8, 1e-4, -1),
        "agent-traces": (16, 16, 1e-5, -1),
        "dpo": (16, 16, 5e-7, -1),
        "policy-gradient": (16, 16, 1e-6, -1),
        "distill": (16, 16, 1e-5, -1),
        "distill-document": (None, 1, 5e-5, -1),  # These two train on `data`, so rules choose what they leave unset.
        "distill-evidence": (None, 1, 5e-5, -1),
        "prolong-sft": (64, 1, 2e-5, 250),
    }
    assert {(r.save_total_limit, r.warmup_ratio, r.min_lr_ratio) for r in recipes.values()} == {(2, 0.05, 0.1)}
    for path in (SHIPPED / "sweeps").glob("*.yaml"):
        points = load_sweep(path.name, {}).points
        assert len(points) > 1 and all(point.tokenized_mds_validation for point in points)


def test_flags_outrank_the_recipe(tmp_path):
    (tmp_path / "r.yaml").write_text("learning_rate: 1e-6\nbf16: yes\nseed: 3\nmax_runtime: 12:00:00\nrun_name: 010\n")
    argv = f"--recipe {tmp_path}/r.yaml --seed=5 --bf16 false --disable-tqdm --max_steps -1 --tokenized_mds_train a b#2"
    recipe = recipe_from_flags([*argv.split(), "--fsdp", "auto_wrap", "offload", "--model_name_or_path", "m"])
    assert (recipe.learning_rate, recipe.seed, recipe.bf16, recipe.disable_tqdm) == (1e-6, 5, False, True)
    assert (recipe.max_runtime, recipe.run_name, recipe.tokenized_mds_train) == (43200, "010", ["a", "b#2"])
    assert recipe.offloads and recipe.model_name_or_path == "m"


def test_values_that_look_like_flags():
    with pytest.raises(UserError, match="Unexpected argument 'b'"):
        recipe_from_flags(["--tokenized_mds_train=a", "b"])
    recipe = recipe_from_flags(["--run_name", "-x", "--tokenized_mds_train", "a", "b", "--wandb_group=--y", "--bf16"])
    assert (recipe.run_name, recipe.tokenized_mds_train, recipe.wandb_group, recipe.bf16) == (
        "-x",
        ["a", "b"],
        "--y",
        True,
    )


def test_a_choice_may_be_typed_in_any_case(tmp_path):
    typed = "lr_scheduler_type: Linear\nmemory_level: None\nexport_dtype: FP32\nlog_level: DEBUG\nreport_to: WandB\n"
    typed += "fsdp: [FULL_SHARD, Offload]\nmax_runtime: 2H\n"
    (tmp_path / "typed.yaml").write_text(f"{typed}run_name: Linear\n")
    (tmp_path / "clean.yaml").write_text(f"{typed.lower()}run_name: Linear\n")
    recipe = load_recipe(tmp_path / "typed.yaml")
    assert recipe == load_recipe(tmp_path / "clean.yaml")
    assert (recipe.memory_level, recipe.export_dtype, recipe.run_name) == ("none", "float32", "Linear")
    assert Parser("submit", JobFlags).parse(["--scheduler", "Slurm"]).scheduler == "slurm"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dumped_recipe_reads_back(tmp_path, encoding):
    recipe = load_recipe(
        "bookclaim", run_name="1e-6", wandb_group="no: é #", config_overrides="rope_theta=1e6,mlp_bias=False"
    )
    assert recipe.config_overrides == {"rope_theta": 1e6, "mlp_bias": False}
    (tmp_path / "r.yaml").write_text(dump_recipe(recipe.model_dump()), encoding, newline="\r\n")
    assert load_recipe(tmp_path / "r.yaml") == recipe


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--learnig_rate 1", "Did you mean 'learning_rate'"),
        ("--tokenized_mds_test a", r"'tokenized_mds_test'\. Evaluate a model with `finetune eval`"),
        ("--eval_on_start", "Put it in trainer_args"),
        ("--learning_rate fast", "learning_rate.*'fast'"),
        ("--learning_rate nan", "learning_rate"),
        ("--learning_rate", "needs a value"),
        ("--seed 1 2", "takes one value"),
        ("bookclaim.yaml", "Write --recipe"),
        ("--recipe nope", "bookclaim.yaml"),
        ("--fsdp ofload", "'ofload' is not one of"),
        ("--optim sgd", "adamw_torch"),
        ("--trainer_args label_smoothing_factor=0.1", "label_smoothing_factor"),
        ("--trainer_args seed=1", "setting of its own"),
        ("--config_overrides_json {oops", "config_overrides_json"),
        ("--seq_parallel_size 4 --ring_size 3", "must divide"),
        ("--do_eval", "tokenized_mds_validation"),
        ("--gradient_checkpointing false --memory_level lean", "gradient_checkpointing true"),
    ],
)
def test_mistakes_in_flags(argv, message):
    with pytest.raises(UserError, match=message):
        recipe_from_flags(argv.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2.*twice"),
        ("- a", "key: value"),
        ("max_steps: true", "needs a number"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
    ],
)
def test_mistakes_in_files(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_the_true_batch():
    flags = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "seq_parallel_size": 8}
    assert resolve_layout(load_recipe(**flags), 8, 8).batch == 2
    assert resolve_layout(load_recipe(**flags, global_batch_size=4), 16, 8).data == 2
    assert resolve_layout(load_recipe("bookclaim"), 3, 3).sequence == 3
    with pytest.raises(UserError, match=r"global_batch_size alone.*per_device_max_tokens"):
        resolve_layout(load_recipe(**flags, global_batch_size=16), 8, 8)
    with pytest.raises(UserError, match="Sizes that do: 1, 2, 3, 6"):
        resolve_layout(Recipe(seq_parallel_size=4, global_batch_size=2), 6, 6)
    with pytest.raises(UserError, match="set global_batch_size"):
        resolve_layout(load_recipe(**flags), 2, 2)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("cosine", [0, 0.5, 1, 0.86820, 0.55, 0.23180]),
        ("linear", [0, 0.5, 1, 0.775, 0.55, 0.325]),
        ("constant", [0, 0.5, 1, 1, 1, 1]),
    ],
)
def test_schedules(kind, wanted):
    assert [Schedule(kind, 6, 2, 0.1).factor(step) for step in range(6)] == pytest.approx(wanted, abs=1e-5)


def test_a_text_setting_keeps_its_text(tmp_path):
    typed = {
        "run_name": "1.10",
        "model_revision": "12e4567",
        "wandb_group": "no",
        "output_dir": "1_000",
        "wandb_entity": "+1",
    }
    lines = "".join(f"{key}: {text}\n" for key, text in typed.items())
    (tmp_path / "r.yaml").write_text(lines + "tokenized_mds_train: [2.50, 1e3]\nwandb_project: null\nfsdp: no")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert {key: getattr(recipe, key) for key in typed} == typed
    assert (recipe.tokenized_mds_train, recipe.wandb_project, recipe.fsdp) == (["2.50", "1e3"], None, "")
    (tmp_path / "s.yaml").write_text("output_dir: 3.10\ngrid: {model_revision: [1.10, 1.1]}")
    assert [point.output_dir for point in load_sweep(tmp_path / "s.yaml", {}).points] == [
        "3.10/model_revision-1.10",
        "3.10/model_revision-1.1",
    ]
