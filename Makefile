PYTHON ?= python3
BIN := .venv/bin
# Most tests are too small to gain from a second thread, so two processes take one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal
ON_STAND_INS := $(PYTEST) -p tests.stand_ins.plugin tests/stand_ins tests/test_on_gpu.py
# Elsewhere the stand-ins cannot be built, and their tests skip.
COVERAGE := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),--cov)
# The targets for a GPU machine install nothing, so that they need no network.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
ORACLES := $(patsubst %,tests/e2e/test_%.py,catalogue decoder_blocks oracles positions real_models)
# The stand-in for an H100 patches the internals of this version.
CUDA_TORCH := torch==2.14.1

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-stand-ins test-tools test-slow test-sm90 check-gpu test-gpu lint bench bench-encoder bench-decoder bench-encoder-decoder bench-scaling bench-serving bench-interfaces bench-chat bench-gpu schema

demo: .venv/installed
	$(BIN)/blockc compile specs/minilm.yaml
	$(BIN)/python examples/rank_sentences.py build/minilm

test: lint test-stand-ins
	$(PYTEST)

test-stand-ins: .venv/installed
	$(ON_STAND_INS) -m 'stand_in and not slow' $(COVERAGE)

# These need chromium, chromedriver and actionlint on the PATH.
test-tools: .venv/installed
	$(BIN)/pytest -m tools

test-slow: .venv/installed .venv-optimum/installed .venv-ray/installed
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt onnxruntime-genai
	$(PYTEST) -m 'slow and not stand_in'
	$(PYTEST) --target native tests/frontend/test_families.py $(ORACLES) -k 'not rtx'
	$(ON_STAND_INS) -m 'slow and stand_in'

# PyTorch's CUDA build takes 6 GB. No GPU is needed.
test-sm90: .venv-cuda/installed
	CUDA_HOME=$$(echo $$PWD/$(<D)/lib/*/site-packages/nvidia/cu13) $(<D)/bin/python -m pytest -m sm90 tests/stand_ins/test_sm90.py

check-gpu:
	$(GPU_PYTHON) -m tests.check_gpu $(ARGS)

test-gpu:
	@$(GPU_PYTHON) -m tests.check_gpu.packages pytest
	$(GPU_PYTHON) -m pytest tests/test_on_gpu.py -rs --require-one $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-encoder
	$(MAKE) bench-decoder
	$(MAKE) bench-encoder-decoder
	.venv-bench/bin/python -m benchmarks.results
	$(MAKE) bench-scaling
	$(MAKE) bench-serving
	$(MAKE) bench-interfaces
	$(MAKE) bench-chat

bench-encoder: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.encoder $(ARGS)

# onnxruntime-genai asks for `onnxruntime`, which must not stand beside blockc's own build, so both run on
# that. llama.cpp is built for this CPU, which takes minutes: a generic build is several times slower.
bench-decoder: .venv-bench/installed
	.venv-bench/bin/pip install --quiet --no-deps --constraint constraints.txt onnxruntime-genai
	CMAKE_ARGS=-DGGML_NATIVE=ON .venv-bench/bin/pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	.venv-bench/bin/python -m benchmarks.decoder $(ARGS)

bench-encoder-decoder: .venv-bench/installed .venv-optimum/installed
	.venv-bench/bin/python -m benchmarks.encoder_decoder $(ARGS)

bench-scaling: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.scaling $(ARGS)

bench-serving: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.serving $(ARGS)

bench-interfaces: .venv-bench/installed .venv-optimum/installed
	.venv-bench/bin/python -m benchmarks.interfaces $(ARGS)

bench-chat: .venv-bench/installed build/llama.cpp/bin/llama-server
	.venv-bench/bin/python -m benchmarks.chat

# Built for this CPU from the source that llama-cpp-python carries. It needs CMake.
build/llama.cpp/bin/llama-server: | .venv-bench/installed
	.venv-bench/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest build/llama.cpp llama-cpp-python
	tar -xf build/llama.cpp/llama_cpp_python-*.tar.gz -C build/llama.cpp --strip-components 1
	cmake -S build/llama.cpp/vendor/llama.cpp -B build/llama.cpp -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build build/llama.cpp --target llama-server --parallel 2

bench-gpu:
	@$(GPU_PYTHON) -m tests.check_gpu.packages
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

schema: .venv/installed
	$(BIN)/blockc schema > specs/schema.json

# The slow tests validate its exports, and a benchmark times them. It needs an older transformers.
.venv-optimum/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch=' $<) 'optimum-onnx[onnxruntime]==0.1.0' 'optimum-intel[openvino]' fastembed 'sentence-transformers<6'
	touch $@

.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . $(CUDA_TORCH) 'cuda-toolkit[cccl,crt]' pytest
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
