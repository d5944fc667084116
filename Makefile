BIN := .venv/bin
INPUTS := pyproject.toml setup.py constraints.txt scripts/setup.sh $(shell find engine/native/src -type f)

.PHONY: demo test gpu lint setup clean

demo: .venv/installed
	$(BIN)/swarmctl demo

# The tests start hundreds of processes, each of which would compile the source if Python may not save it.
test: setup
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

gpu: setup
	REQUIRE_GPU=1 $(BIN)/pytest tests/gpu
	$(BIN)/python -m bench.transformers_path --device auto

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed-dev

.venv/installed: $(INPUTS)
	scripts/setup.sh
	touch $@

.venv/installed-dev: $(INPUTS)
	scripts/setup.sh dev
	touch .venv/installed $@

clean:
	rm -rf .venv build dist *.egg-info engine/native/*.so
