PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test interop

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/graftseg demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# Other people's programs read what graftseg writes, and the reverse. Three come from Debian or Ubuntu.
interop: install
	command -v dcmdump && command -v dciodvfy && command -v plastimatch || { \
		sudo=$$(command -v sudo); $$sudo apt-get update && \
		$$sudo apt-get install --yes --no-install-recommends dcmtk dicom3tools plastimatch; }
	$(BIN)/pip install --quiet dcmqi slicerio
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q tests/interop.py
