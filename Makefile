PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
INSTALLED := .venv/installed
BENCHMARKS := bench-clickhouse bench-scaling bench-diff bench-mysql bench-maxcompute bench-row_sync

.PHONY: install servers demo test lint format soak bench $(BENCHMARKS) acceptance lock

install: $(INSTALLED)

servers: install
	.ci/install-servers

demo: install
	$(BIN)/migration-assets demo $(ARGS)

test: lint servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict migration_assets
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

soak: install servers
	$(BIN)/pytest -m soak --timeout 0 $(ARGS)

bench: $(BENCHMARKS)

bench-clickhouse: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-mysql bench-row_sync: servers

bench-diff bench-maxcompute bench-mysql bench-row_sync bench-scaling: bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

acceptance: install
	$(BIN)/python -m benchmarks.acceptance $(ARGS)

# Keeps the present pins where it can; `make lock ARGS=--upgrade` renews them.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --extra all --group dev --group bench --universal \
		--python-version 3.11 --no-annotate --custom-compile-command "make lock" \
		--quiet --output-file requirements.txt $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "uv>=0.9"

# Without bytecode, every command would take twice as long to start.
$(INSTALLED): pyproject.toml requirements.txt | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
		--requirement requirements.txt --editable .
	touch $@
