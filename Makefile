BIN := .venv/bin

.PHONY: install quickstart lint test test-slow lock

install: .venv/installed

.venv/installed: pyproject.toml requirements/dev.txt tools/install.sh
	tools/install.sh
	touch $@

quickstart: install
	$(BIN)/moerl train quickstart $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lock:
	tools/install.sh --lock
