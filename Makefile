PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PARALLEL := --numprocesses auto --maxprocesses 4
PYTEST := $(BIN)/pytest $(PARALLEL)
QUICK := "not (slow or s3 or sglang or vllm or peers)"
DEMO := build/demo
BENCH_DATA = $(if $(DATA),--data $(DATA)) $(if $(LIMIT),--limit $(LIMIT))
WEED ?= build/seaweedfs/bin/weed
SGLANG ?= build/sglang
VLLM ?= build/vllm
PEERS ?= build/peers
OLDEST ?= build/oldest
FUZZ_SECONDS ?= 60
CPU_TESTS := test test-slow test-s3 test-sglang test-vllm test-peers test-oldest

.PHONY: demo $(CPU_TESTS) test-gpu fuzz bench bench-gpu bench-sglang bench-vllm lint format

demo: $(INSTALLED)
	rm -rf $(DEMO)
	$(BIN)/speccache capture --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--data examples/conversations.jsonl --out $(DEMO)
	$(BIN)/speccache validate $(DEMO)
	$(BIN)/speccache inspect $(DEMO)
	$(BIN)/speccache inspect $(DEMO) --sample 0
	$(BIN)/python examples/read_batches.py $(DEMO)

# These compare bits with forwards on the CPU, so they must not find a GPU.
$(CPU_TESTS): export CUDA_VISIBLE_DEVICES =

test: $(INSTALLED)
	$(PYTEST) -m $(QUICK)

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m cuda

# The lowest version of each dependency that pyproject.toml admits, and the newest test tools.
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --resolution lowest-direct \
		--editable ".[capture,hub-data,s3,sglang,tensorboard,vllm]"
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --editable ".[dev]"
	$(OLDEST)/bin/pytest $(PARALLEL) -m $(QUICK)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

# The tests start the server on loopback, restart it and stop it.
test-s3: $(INSTALLED) $(WEED)
	SPECCACHE_TEST_WEED=$(abspath $(WEED)) $(BIN)/pytest -m s3

build/seaweedfs/bin/weed:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or give WEED=path/to/weed."; exit 2; }
	micromamba create --yes --quiet --prefix $(abspath build/seaweedfs) --channel conda-forge seaweedfs=4.18

# SGLang gets an environment of its own. The tests start its servers on loopback and stop them.
test-sglang: $(INSTALLED) $(SGLANG)/.installed
	SPECCACHE_TEST_SGLANG=$(abspath $(SGLANG)) $(BIN)/pytest -m sglang

$(SGLANG)/.installed: producers/speccache_sglang/server/requirements-cpu.txt
	$(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install --no-deps --no-compile --requirement $<
	touch $@

# So does vLLM.
test-vllm: $(INSTALLED) $(VLLM)/.installed
	SPECCACHE_TEST_VLLM=$(abspath $(VLLM)) $(BIN)/pytest -m vllm

$(VLLM)/.installed: producers/speccache_vllm/server/requirements-cpu.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --no-deps --no-compile --requirement $<
	touch $@

# The tests run in the peers' environment, and capture in ours. Nothing is compiled for a GPU.
test-peers: $(INSTALLED) $(PEERS)/.installed
	$(PEERS)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	TORCHDYNAMO_DISABLE=1 SPECCACHE_TEST_PYTHON=$(abspath $(BIN)/python) \
		$(PEERS)/bin/python -m pytest tests/peers

$(PEERS)/.installed: tests/peers/requirements.txt tests/peers/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --no-compile --requirement tests/peers/requirements.txt
	$(PEERS)/bin/pip install --no-compile --no-deps --requirement tests/peers/peers.txt
	touch $@

fuzz: $(INSTALLED)
	$(BIN)/pip install atheris
	$(BIN)/python -m tests.fuzzing --seconds $(FUZZ_SECONDS) --out build/fuzz

bench: $(INSTALLED)
	$(BIN)/python benchmarks/loading.py $(BENCH_DATA) $(if $(DEEPSPEC),--deepspec $(DEEPSPEC)) \
		$(if $(PEER_PYTHON),--peer-python $(PEER_PYTHON))
	$(BIN)/python benchmarks/capture.py $(BENCH_DATA)
	$(BIN)/python benchmarks/writing.py
	$(BIN)/python benchmarks/codec_figures.py --reading
	$(BIN)/python benchmarks/lockstep.py $(if $(DATA),--data $(DATA))
	$(BIN)/python benchmarks/following.py $(if $(DATA),--data $(DATA))
	$(BIN)/python benchmarks/following_at_scale.py

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py

bench-sglang: $(INSTALLED) $(SGLANG)/.installed
	$(BIN)/python benchmarks/server_capture.py sglang --environment $(SGLANG) $(BENCH_DATA)

bench-vllm: $(INSTALLED) $(VLLM)/.installed
	$(BIN)/python benchmarks/server_capture.py vllm --environment $(VLLM) $(BENCH_DATA)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
