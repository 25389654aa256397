BIN := .venv/bin

.PHONY: install bubblewrap quickstart lint test test-slow lock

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

# The sandbox's tests skip without it. Only root gets it unasked.
bubblewrap:
	@command -v bwrap >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq bubblewrap >/dev/null; } \
	  || echo "The sandbox's tests will be skipped. To run them: sudo apt install bubblewrap"

test: lint bubblewrap
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lock:
	tools/install.sh --lock
