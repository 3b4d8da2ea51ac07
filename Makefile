PYTHON ?= python3
BIN := .venv/bin
# The disk faults mount a file system, which nothing else should see.
UNSHARE := unshare --mount $(if $(filter 0,$(shell id -u)),,--map-current-user --keep-caps)

.PHONY: demo test lint bench faults fuzz clean

demo: .venv/.runtime
	@$(BIN)/grantgate demo

# Without bytecode, each process would compile the tests and their helpers again.
test: .venv/.dev peers
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv-peers/.installed peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

faults: .venv/.dev
	$(UNSHARE) $(BIN)/pytest tests/campaigns/faults.py -o timeout=1800 -s $(ARGS)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.campaigns.fuzz $(ARGS)

.PHONY: peers
peers:
	@sh tests/peers/install.sh

.venv/.runtime: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@$(BIN)/python -m compileall -q lib execution
	@touch $@

.venv/.dev: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@$(BIN)/python -m compileall -q lib execution
	@touch .venv/.runtime $@

.venv-peers/.installed: tests/benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@

clean:
	rm -rf .venv .venv-peers .tools tests/peers/node_modules
