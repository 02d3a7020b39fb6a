PYTHON ?= python3
BIN := .venv/bin
LOCK := .ci/constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --no-warn-conflicts --constraint $(LOCK)
KERNELS := $(wildcard kernels/* tests/support/emulator/*.h tests/support/emulator/*.cpp)
VLLM ?= 0.36
VLLM_ENV ?= .venv/vllm
VLLM_PYTHON = $(<D)/bin/python
# The tests start hundreds of processes, and each would otherwise compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup lock programs torch torch-cpu demo test test-pods test-discovery lint format sanitize sizing
.PHONY: lock-vllm test-vllm test-dynamo-vllm vllm-bench test-agents test-evals ttft
.NOTPARALLEL:

setup: .venv/.ready

# ai-dynamo goes in without its requirements: see the `frontend` extra in pyproject.toml.
.venv/.ready: pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps ai-dynamo==1.6.1
	touch $@

# Brings the locks in line with pyproject.toml, moving as few versions as it can. UPGRADE=1 moves them all.
lock:
	@test -x $(BIN)/uv || $(MAKE) setup
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra torch --extra evals --python-version 3.11 --python-platform linux \
		--quiet --no-header --no-annotate $(if $(UPGRADE),--upgrade) --output-file $(LOCK)
	cd .ci/agents && npm install --silent --package-lock-only --ignore-scripts --omit-lockfile-registry-resolved
	$(MAKE) lock-vllm

programs:
	@.ci/programs

# PyPI's torch brings several GB of CUDA libraries, so it is installed only on request.
torch: setup
	$(INSTALL) torch

torch-cpu: setup
	@$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(INSTALL) "$$(grep '^torch==' $(LOCK))+cpu" 2>/dev/null \
		|| echo "pip found no CPU build of torch, which a few tests need. 'make torch' installs the CUDA build (several GB)."

# make demo [REQUESTS=FILE] [MODEL=NAME_OR_FOLDER]. The shell reads both from the environment, so any name is safe.
demo: setup
	@$(BIN)/python -m dynamo_graphtok.local.demo $${REQUESTS:+--requests "$$REQUESTS"} $${MODEL:+--model "$$MODEL"}

PYTEST := PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
# These start, load and kill many pods, which is slow.
POD_TESTS := $(addprefix tests/frontend/,models process server soak test_requests.py) tests/examples tests/local tests/sizing

test: programs setup torch-cpu
	$(PYTEST) $(addprefix --ignore=,$(POD_TESTS))

test-pods: programs setup torch-cpu
	$(PYTEST) $(POD_TESTS)

# lm-evaluation-harness scores a small real model through the frontend, and by itself.
test-evals: setup torch-cpu
	$(INSTALL) --editable ".[evals]"
	GRAPHTOK_EVALS=1 $(BIN)/python -m pytest tests/examples/test_lm_eval.py

AGENTS := .venv/agents

$(AGENTS)/.ready: .ci/agents/package.json .ci/agents/package-lock.json
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && npm ci --silent --no-audit --no-fund
	touch $@

# Real coding agents, in a network namespace that has only loopback. So the tokenizer is fetched first.
test-agents: setup $(AGENTS)/.ready
	$(BIN)/python -c 'from tests.support.families import folder; folder("qwen3")'
	GRAPHTOK_AGENTS=$(AGENTS) PATH="$$PATH:/usr/sbin" unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest tests/agents'

# Discovery through a real etcd and a real Kubernetes API server, which micromamba takes from conda-forge.
CONTROL_PLANE ?= .venv/control-plane
$(CONTROL_PLANE)/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix $(abspath $(CONTROL_PLANE)) --override-channels --channel conda-forge \
		kubernetes-server=1.34 etcd

test-discovery: setup $(CONTROL_PLANE)/bin/kube-apiserver
	$(BIN)/python -c 'from tests.support.families import folder; folder("smollm2")'
	PATH="$(abspath $(CONTROL_PLANE))/bin:$$PATH:/usr/sbin" unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest tests/discovery'

# Each release of vLLM has an environment of its own, without the libraries for a GPU: the model is scripted.
$(VLLM_ENV)-%/.ready: .ci/vllm/%.txt pyproject.toml | setup
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps --requirements $< --editable .
	torch=$$(grep '^torch==' $(LOCK)); install="$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts"; \
		$$install "$$torch+cpu" 2>/dev/null || $$install "$$torch"
	touch $@

# The plug-in on real vLLM. VLLM=0.31 chooses the release that Dynamo pins.
test-vllm: $(VLLM_ENV)-$(VLLM)/.ready
	$(VLLM_PYTHON) -m pytest tests/vllm/test_server.py tests/vllm/test_models.py

# The frontend before a real `python -m dynamo.vllm`.
test-dynamo-vllm: $(VLLM_ENV)-0.31/.ready
	$(VLLM_PYTHON) -m pytest tests/vllm/test_dynamo_worker.py

vllm-bench: $(VLLM_ENV)-$(VLLM)/.ready
	$(VLLM_PYTHON) -m tests.vllm.benchmark --scripted --loads alone $(BENCH)

# The time to first token on a GPU. PYTHON is that of an environment with vLLM and this package.
ttft:
	$(PYTHON) -m tests.vllm.benchmark $(BENCH)

LOCK_VLLM := $(BIN)/uv pip compile pyproject.toml - --excludes .ci/vllm/excludes.txt --python-version 3.11 \
	--python-platform x86_64-manylinux_2_34 --quiet --no-header --no-annotate $(if $(UPGRADE),--upgrade)

lock-vllm:
	printf '%s\n' vllm==0.36.0 pytest | $(LOCK_VLLM) --output-file .ci/vllm/0.36.txt
	printf '%s\n' vllm==0.31.0 pytest | $(LOCK_VLLM) --extra dynamo --output-file .ci/vllm/0.31.txt

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(KERNELS)
	$(BIN)/mypy

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# Needs a GPU and the CUDA toolkit.
sanitize: setup
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m pytest tests/tokenizer/gpu tests/tokenizer/test_batches.py || exit; \
	done

# A short capacity search that suits two cores and no GPU. Status 4 says only that its time ran out.
SEARCH := $(BIN)/graphtok capacity --tokenizer openai-community/gpt2 --chat-template load/gpt2.jinja \
	--duration 8 --probe 3 --warm-up 40 --min-requests 100 --precision 0.1 --max-trials 4 --out results/sizing

sizing: setup
	$(SEARCH) --frontends graphtok-cpu stock-fastokens --context-tokens 121k 512k --probes 2 \
		--stock-settings '{"keep_heap": true, "cache_mib_per_core": 2048}' --time-limit 500 || test $$? = 4
	$(SEARCH) --frontends stock --time-limit 120 || test $$? = 4
	$(BIN)/graphtok report results/sizing
