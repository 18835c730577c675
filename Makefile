PYTHON ?= python3
VENV ?= .venv
STREAMING_VENV ?= $(VENV)-streaming
MIDDLE_VENV ?= $(VENV)-middle
BIN := $(VENV)/bin
# UV=1 installs with uv, which is faster, but does not read pip's settings.
INSTALL = $(if $(UV),$(BIN)/uv pip install --python $(1)/bin/python,$(1)/bin/pip install) --quiet
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
HIDE := import sys; sys.modules.update(dict.fromkeys(["bitsandbytes", "datasets", "kernels", "peft", "trl"]))
# Tests that need Slurm, MPICH, shellcheck or Chromium run with SYSTEM=1, and the widest ones with SLOW=1.
# ARGS goes to pytest or to the demo.
TIER := $(if $(SLOW),, and not slow)
MARKS := not streaming and not sim and not launchers$(TIER)$(if $(SYSTEM),, and not system)$(if $(OFFLINE), and not network)
# The tests that depend most on the version of transformers.
VERSION_BOUND := tests/data/test_streaming.py tests/data/test_tokens.py tests/project/test_release.py \
	tests/models/test_export.py tests/models/test_model_configs.py tests/run/test_trainer.py \
	tests/engine/test_families.py::test_eval_equals_the_stock_model 'tests/engine/test_families.py::test_every_family[2-2-1]'
MIDDLE_BOUND := tests/models/test_model_configs.py \
	$(if $(SLOW),tests/engine/test_experts.py tests/engine/test_families.py::test_eval_equals_the_stock_model) \
	'tests/engine/test_families.py::test_every_family$(if $(SLOW),,[2-2-1])' \
	tests/models/test_quantized.py::test_published_checkpoints_load_as_they_are

QUICK := tests/batching/test_batching.py tests/config tests/data/test_tokens.py \
	tests/engine/test_parity.py::test_one_rank

.PHONY: install install-streaming demo lint benchmark docs manual
.PHONY: quick test test-sim test-middle test-streaming test-launchers test-gpu test-gpu-tiny test-wheel

install: $(VENV)/.installed

install-streaming: $(STREAMING_VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints/main.txt
	$(PYTHON) -m venv $(VENV)
	$(if $(UV),$(BIN)/pip install --quiet -c constraints/main.txt uv)
	$(call INSTALL,$(VENV)) -c constraints/main.txt -e '.[dev]'
	touch $@

$(VENV)/.benchmark: $(VENV)/.installed
	$(call INSTALL,$(VENV)) -c constraints/main.txt -e '.[benchmark]'
	touch $@

# Only what differs. The rest, torch too, is borrowed from the first environment, but for what needs transformers 5.
$(STREAMING_VENV)/.installed: $(VENV)/.installed constraints/streaming.txt constraints/streaming-alone.txt
	$(PYTHON) -m venv --clear $(STREAMING_VENV)
	$(call INSTALL,$(STREAMING_VENV)) -r constraints/streaming.txt
	$(call INSTALL,$(STREAMING_VENV)) --no-deps -r constraints/streaming-alone.txt
	printf '%s\n' "$$($(BIN)/python -c '$(SITE)')" '$(CURDIR)' '$(CURDIR)/tests/helpers/no_vision' '$(HIDE)' \
		>"$$($(STREAMING_VENV)/bin/python -c '$(SITE)')/borrowed.pth"
	touch $@

# transformers 5.17 and PEFT 0.21, which lie between the versions of the other two. The rest is borrowed.
$(MIDDLE_VENV)/.installed: $(VENV)/.installed constraints/middle.txt
	$(PYTHON) -m venv --clear $(MIDDLE_VENV)
	$(call INSTALL,$(MIDDLE_VENV)) --no-deps -r constraints/middle.txt
	printf '%s\n' "$$($(BIN)/python -c '$(SITE)')" '$(CURDIR)' >"$$($(MIDDLE_VENV)/bin/python -c '$(SITE)')/borrowed.pth"
	touch $@

demo: install
	$(BIN)/finetune demo $(ARGS)

# The inner loop: all that needs no model, and one rank's gradients against the plain loop.
quick: install
	$(BIN)/pytest -q $(QUICK) $(ARGS)

test: install
	$(BIN)/pytest -n 2 -m '$(MARKS)' $(ARGS)

# The product on a simulated GPU, which g++ compiles. SLOW=1 runs the wide set of jobs.
test-sim: install
	$(BIN)/pytest -n 2 -m 'sim$(TIER)' tests/engine/test_simulated_gpu.py tests/project/test_combinations.py $(ARGS)

# The tests that depend most on the version of transformers, under 5.17.
test-middle: $(MIDDLE_VENV)/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(MIDDLE_VENV)/bin/python -m pytest \
		-p xdist -p timeout -n 2 -m 'not streaming$(TIER)' $(MIDDLE_BOUND) $(ARGS)

# The real mosaicml-streaming, and those tests again under transformers 4.57. SLOW=1 runs the whole core of the suite.
test-streaming: install install-streaming
	PYTHON_WITH_TRANSFORMERS_5=$(abspath $(BIN)/python) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(STREAMING_VENV)/bin/python -m pytest \
		-p xdist -p timeout -n 2 -m '(streaming or core)$(TIER)' $(if $(SLOW),,$(VERSION_BOUND)) $(ARGS)

# A real Ray cluster on loopback, and Open MPI, which must be installed.
test-launchers: install
	$(BIN)/pip install --quiet -c constraints/main.txt -e '.[ray]'
	$(BIN)/pytest -m launchers $(ARGS)

# On the Python at hand, with no virtual environment. ARGS='--data FILE' gives it real books.
test-gpu:
	$(PYTHON) scripts/gpu_check $(ARGS)

# Every stage of it, shrunk for a CPU.
test-gpu-tiny: $(VENV)/.benchmark
	$(BIN)/python scripts/gpu_check --tiny $(ARGS)

test-wheel: install
	scripts/check-wheel.sh $(abspath $(BIN)/python)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/.benchmark
	$(BIN)/python benchmarks/compare.py $(ARGS)

docs: install
	$(BIN)/python scripts/settings_page.py >docs/settings.md
	$(BIN)/python scripts/api_page.py >docs/api.md

# The docs as a site, in build/manual/index.html. A link that leads nowhere is an error.
manual: install
	rm -rf build/manual-sources
	mkdir -p build/manual-sources
	ln -s $(abspath docs examples README.md CHANGELOG.md CONTRIBUTING.md) build/manual-sources
	$(BIN)/mkdocs build
