PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test chromium lint pytest interop

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/graftseg demo

# Where programs that the checks need are missing, they come from Debian or Ubuntu.
APT = { sudo=$$(command -v sudo); $$sudo apt-get update -qq && $$sudo apt-get install -qq --no-install-recommends $(1); }

# Steps that use one core each run side by side.
test:
	$(MAKE) --jobs 2 install chromium
	$(MAKE) --jobs 2 lint pytest

chromium:
	command -v chromium || command -v chromium-browser || $(call APT,chromium) || \
		echo "No Chromium: the report's browser tests will be skipped."

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# Other people's programs read what graftseg writes, and the reverse.
interop: install
	command -v dcmdump && command -v dciodvfy && command -v plastimatch || $(call APT,dcmtk dicom3tools plastimatch)
	$(BIN)/pip install --quiet dcmqi slicerio
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q tests/interop.py
