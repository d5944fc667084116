BIN := .venv/bin
INPUTS := pyproject.toml setup.py constraints.txt scripts/setup.sh $(shell find engine/*/src -type f)

# llama.cpp's back end for `make gpu`, and peerd's name for its first device.
BACKEND ?= $(if $(filter Darwin,$(shell uname)),metal,$(if $(shell command -v nvidia-smi),cuda,vulkan))
DEVICE ?= $(if $(filter metal,$(BACKEND)),mps,$(BACKEND):0)
# The driver of Mesa's software device, for `make vulkan`.
LAVAPIPE ?= $(firstword $(wildcard $(addprefix /usr/share/vulkan/icd.d/lvp_icd.,json $(shell uname -m).json)))
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo wheel test firefox clients installs gpu vulkan lavapipe lint setup clean

demo: .venv/installed
	$(BIN)/swarmctl demo

wheel:
	scripts/build_wheel.sh

# The tests start hundreds of processes, each of which would compile the source if Python may not save it.
test: setup
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The page's tests, which `make test` runs in Chromium.
firefox: setup
	BROWSER_NAME=firefox $(BIN)/pytest --numprocesses 2 --dist loadfile tests/page

# Codex, the Vercel AI SDK, LiteLLM and lm-eval, against a swarm on this machine. Needs node 20.
clients: setup $(foreach name,node litellm lm-eval,.venv/clients/$(name)/installed)
	$(BIN)/pytest tests/clients

# Real installs with uv and pipx, from the wheel and from a git URL.
installs: setup wheel
	$(BIN)/pip install --quiet pipx uv
	$(BIN)/pytest --capture=no tests/install

# torch has no Vulkan, so there its tests may be skipped.
gpu: .venv/installed-for-$(BACKEND)
	$(if $(filter vulkan,$(BACKEND)),,REQUIRE_GPU=1) LLAMACPP_DEVICE=$(DEVICE) $(BIN)/pytest tests/gpu
	$(BIN)/pip install --quiet cmake ninja
	PATH="$$PATH:$(CURDIR)/$(BIN)" $(BIN)/python -m bench.speed --device $(DEVICE) \
		--only decode prompt latency --contenders llamacpp q4_k_m rpc_q4_k_m
	$(if $(filter vulkan,$(BACKEND)),,$(BIN)/python -m bench.transformers_path --device auto)

# llama.cpp passes over a software device unless GGML_VK_VISIBLE_DEVICES names it.
vulkan: lavapipe setup .venv/vulkan
	PYTHONPATH="$(CURDIR)/.venv/vulkan" VK_ICD_FILENAMES="$(LAVAPIPE)" GGML_VK_VISIBLE_DEVICES=0 \
		LLAMACPP_DEVICE=vulkan:0 $(BIN)/pytest tests/gpu/test_llamacpp.py

# A driver's file gives only the release of the Vulkan headers that it was built with: 230 for Mesa 22.3.
lavapipe:
	@awk -F '[."]' '/api_version/ && $$6 > 230 { ok = 1 } END { exit !ok }' $(LAVAPIPE) </dev/null || { \
		echo "This needs Mesa's software Vulkan device, newer than Mesa 22, which crashes. Install" \
		"mesa-vulkan-drivers, or name another driver: make vulkan LAVAPIPE=/path/to/lvp_icd.json" >&2; exit 1; }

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

.venv/installed-for-%: $(INPUTS)
	scripts/setup.sh dev $*
	rm -f .venv/installed-for-*
	touch .venv/installed .venv/installed-dev $@

.venv/vulkan: pyproject.toml scripts/build_llamacpp.sh scripts/llamacpp.cmake | setup
	QUICK_BUILD=1 scripts/build_llamacpp.sh vulkan .venv/wheels/vulkan
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ .venv/wheels/vulkan/*.whl

.venv/clients/node/installed: tests/clients/package.json | setup
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --no-update-notifier
	touch $@

.venv/clients/litellm/installed: | setup
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile litellm==1.115.1
	touch $@

# It borrows our packages, torch and transformers among them.
.venv/clients/lm-eval/installed: constraints.txt | setup
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c '$(PACKAGES)' > "$$($(@D)/bin/python -c '$(PACKAGES)')/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt 'lm-eval[api]==0.4.13'
	touch $@

clean:
	rm -rf .venv build dist *.egg-info engine/native/*.so engine/llamacpp/inside/*.so
