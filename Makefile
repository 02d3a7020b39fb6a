PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint sanitize sizing

setup: .venv/.ready

# ai-dynamo goes in without its requirements: see the `frontend` extra in pyproject.toml.
.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps ai-dynamo==1.6.1
	touch $@

# make demo [REQUESTS=FILE] [MODEL=NAME_OR_FOLDER]. The shell reads both from the environment, so any name is safe.
demo: setup
	@$(BIN)/python -m dynamo_graphtok.local.demo $${REQUESTS:+--requests "$$REQUESTS"} $${MODEL:+--model "$$MODEL"}

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU and the CUDA toolkit.
sanitize: setup
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m pytest tests/gpu || exit; \
	done

# A short capacity search that suits two cores and no GPU. Status 4 says only that its time ran out.
SEARCH := $(BIN)/graphtok capacity --tokenizer openai-community/gpt2 --chat-template load/gpt2.jinja \
	--duration 8 --probe 3 --warm-up 15 --min-requests 100 --precision 0.1 --max-trials 4 --out results/sizing

sizing: setup
	$(SEARCH) --frontends graphtok-cpu stock-fastokens --context-tokens 121k 512k --stream-interval 10 1 \
		--stock-settings '{"keep_heap": true}' --time-limit 400 || test $$? = 4
	$(SEARCH) --frontends stock --time-limit 120 || test $$? = 4
	$(BIN)/graphtok report results/sizing
