BIN := .venv/bin
# Each test worker keeps ranks and servers of its own. WORKERS=0 halves the memory.
WORKERS ?= 2

.PHONY: install bubblewrap chromium quickstart lint test-unit test test-slow lock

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

# The tests of the sandbox and of the report skip without these. Only root gets them unasked.
bubblewrap chromium:
	@command -v $(subst bubblewrap,bwrap,$@) >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends $@ >/dev/null; } \
	  || echo "Some tests will be skipped. To run them: sudo apt install $@"

# Caching what the tests import is minutes quicker than compiling everything installed.
test-unit test: export PYTHONDONTWRITEBYTECODE =

test-unit: install
	$(BIN)/pytest -m "not slow and not integration" -n $(WORKERS) --dist loadfile $(ARGS)

test: lint bubblewrap chromium
	$(BIN)/pytest -m "not slow" -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)
	$(BIN)/pytest -m "not slow" --simulated-gpu -n $(WORKERS) --dist loadfile $(ARGS) || [ $$? = 5 ]  # 5: ARGS chose no GPU test

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lock:
	tools/install.sh --lock
