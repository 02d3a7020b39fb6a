PYTHON ?= python3
BIN := .venv/bin
SIZING_TOKENIZER ?= HuggingFaceTB/SmolLM2-135M-Instruct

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
