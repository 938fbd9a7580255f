# Each target needs only Python 3.11 or later, git and make, and fetches the rest into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PEERS := benchmarks/peers
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: run test test-slow test-cold lint bench up down docs lock

# A project commits its dvc.lock. Here one would go stale with each edit, and hash an index whose
# bytes vary by machine. DVC refuses one that git ignores, so between runs it is kept in build/.
# A dvc.lock that is already here is yours, and stays.
run: .venv/.run
	@if [ ! -e dvc.lock ]; then \
	  trap '[ ! -e dvc.lock ] || { mkdir -p build && mv dvc.lock build/; }' EXIT; \
	  trap 'exit 130' HUP INT TERM; \
	  [ ! -e build/dvc.lock ] || mv build/dvc.lock .; \
	fi; \
	$(BIN)/pinfold run
	@echo
	@echo "For these commands, first: . .venv/bin/activate"

test: .venv/.dev
	@$(BIN)/python -m compileall -q -x templates src
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not slow and not cold"

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m slow

# With no warm forks, as a user's commands start.
test-cold: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --cold -m cold

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each in turn, even after one has missed its target. For some alone: make bench BENCHMARKS=storage
BENCHMARKS ?= throughput latency slots quotas outage straggler bundles listings growth storage \
  round_trips documents nightly item_history workers batches faults eval_simulation monitor_simulation diagnosis_simulation \
  shift_simulation attribution_simulation plan_simulation
bench: .venv/.dev $(PEERS)/.venv/.done
	@$(BIN)/python -m compileall -q -x templates src
	@status=0; for each in $(BENCHMARKS); do \
	  PYTHONPATH=tests $(BIN)/python benchmarks/$$each.py $(ARGS) || status=1; \
	done; exit $$status

up down: .venv/.run
	@$(BIN)/python infra/stack.py $@

docs: .venv/.dev
	$(BIN)/python docs/generate.py

lock: | $(BIN)/uv
	$(COMPILE) --extra local --extra anthropic pyproject.toml -o requirements.lock
	$(COMPILE) --all-extras --group dev -c requirements.lock pyproject.toml -o requirements-dev.lock
	grep -E '^(openai|prefect|pydantic|pydantic-ai-slim)==' requirements-dev.lock \
	  | $(COMPILE) -c - $(PEERS)/requirements.in -o $(PEERS)/requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Pinfold needs Python 3.11 or later; name one with: make PYTHON=python3.12")'
	@echo "Making .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check uv

.venv/.run: requirements.lock pyproject.toml | $(BIN)/uv
	@echo "Installing packages"
	@$(INSTALL) -r requirements.lock -e .
	@touch $@

.venv/.dev: requirements-dev.lock pyproject.toml | $(BIN)/uv
	@echo "Installing packages"
	@# Pip brought uv, and a test that builds an environment offline needs it in uv's own cache.
	@$(INSTALL) --reinstall-package uv -r requirements-dev.lock -e .
	@touch $@ .venv/.run

$(PEERS)/.venv/.done: $(PEERS)/requirements.lock | $(BIN)/uv
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	@$(BIN)/uv pip sync --quiet --compile-bytecode --python $(@D)/bin/python $<
	@touch $@
