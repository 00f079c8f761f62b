PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PACKAGES = cli launcher payload pilot stagers workspace

.PHONY: demo test lint bench clean

demo: $(VENV)/.installed
	rm -rf build/demo
	$(BIN)/gapfit run examples/pi/pi.toml --slots "$$(nproc)" --dir build/demo
	$(BIN)/gapfit list --json --dir build/demo | $(BIN)/python examples/pi/combine.py

test: $(VENV)/.dev
	$(BIN)/python -m compileall -q $(PACKAGES) api # thousands of commands start, and some may not write bytecode
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .typing && mkdir -p .typing/gapfit
	ln -sr $(PACKAGES) api/*.py .typing/gapfit/
	$(BIN)/mypy --strict
	$(BIN)/python .ci/check_imports.py

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/peerbench.py --install
	$(BIN)/python benchmarks/peerbench.py --gapfit $(BIN)/gapfit

clean:
	rm -rf $(VENV) .typing build *.egg-info

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
