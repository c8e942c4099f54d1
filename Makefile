PYTHON ?= python3
BIN := .venv/bin
# Most tests are too small to gain from a second thread, so two processes take one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-tools test-slow test-gpu lint bench bench-encoder bench-decoder bench-scaling bench-serving bench-gpu schema

demo: .venv/installed
	$(BIN)/blockc compile specs/minilm.yaml
	$(BIN)/python examples/rank_sentences.py build/minilm

test: lint
	$(PYTEST)

# These need chromium, chromedriver and actionlint on the PATH.
test-tools: .venv/installed
	$(BIN)/pytest -m tools

test-slow: .venv/installed .venv-optimum/installed .venv-ray/installed
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt onnxruntime-genai
	$(PYTEST) -m slow

# Install the extras for the targets to test: .venv/bin/pip install -e '.[cuda,tensorrt]'
test-gpu: .venv/installed
	$(BIN)/pytest -m gpu -rs

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-encoder
	$(MAKE) bench-decoder
	.venv-bench/bin/python -m benchmarks.results
	$(MAKE) bench-scaling
	$(MAKE) bench-serving

bench-encoder: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.encoder $(ARGS)

# It asks for `onnxruntime`, which must not stand beside blockc's own build. So both run on that build.
bench-decoder: .venv-bench/installed
	.venv-bench/bin/pip install --quiet --no-deps --constraint constraints.txt onnxruntime-genai
	.venv-bench/bin/python -m benchmarks.decoder $(ARGS)

bench-scaling: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.scaling $(ARGS)

bench-serving: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.serving $(ARGS)

# It installs nothing, so that it needs no network: it takes .venv, or else a Python that has blockc's dependencies and transformers.
bench-gpu:
	HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

schema: .venv/installed
	$(BIN)/blockc schema > specs/schema.json

# The slow tests validate its exports. It needs an older transformers.
.venv-optimum/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch=' $<) 'optimum-onnx[onnxruntime]==0.1.0' 'sentence-transformers<6'
	touch $@

.venv-ray/installed: requirements/runtime.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $< psutil 'ray[serve]'
	touch $@

# The peers get an environment of their own, so that they cannot change what the tests see.
.venv/installed: EXTRA := dev
.venv-bench/installed: EXTRA := bench
.venv/installed .venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRA)]'
	touch $@
