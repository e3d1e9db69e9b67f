# Each target first makes .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, every import of vLLM takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

# ARGS may select nothing in one of the two parts, for which pytest's exit code is 5.
PYTEST = $(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS) \
	$(if $(ARGS),|| [ $$? = 5 ])

.PHONY: test test-interpreted lint demo install submission

# tests/conftest.py says why there are two parts. The first failed one ends the run.
test: .venv/.dev
	@$(MAKE) --no-print-directory -j2 lint test-interpreted
	$(PYTEST)

test-interpreted: .venv/.dev
	TRITON_INTERPRET=1 $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/.base
	$(BIN)/python -m glmpatch demo $(ARGS)

# Fills submission/, then compiles for sm_100, which needs no GPU.
submission: .venv/.base
	$(BIN)/python -m glmpatch bundle
	$(BIN)/python -m glmpatch rehearse $(ARGS)

install: .venv/.dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "glmpatch needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

# uv is much quicker, where there is one.
define install
	if uv --version >/dev/null 2>&1; then uv pip install --python $(BIN)/python --editable $(1); \
	else $(BIN)/python -m pip install --editable $(1); fi
	touch $@
endef

.venv/.base: pyproject.toml setup.py | $(BIN)/python
	$(call install,.)

.venv/.dev: pyproject.toml setup.py | $(BIN)/python
	$(call install,'.[dev]')
	touch .venv/.base
