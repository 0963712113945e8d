PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. The package itself allows a range.
TORCH ?= torch==2.13.0
# The tests read one file of each. Both need other releases of torch or transformers, so they stay off the path.
ORACLES := --no-deps --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64 \
	auto-gptq==0.7.1 autoawq==0.2.7.post3
# Triton is 700 MB, and transformers would take up fla, so these stay off the path too.
KERNELS := --no-deps triton==3.7.1 fla-core==0.6.2 einops liger-kernel==0.8.7
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-all test-kernels test-servers test-versions lint compiled bench gpu gpu-wheels

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/oracles $(ORACLES)
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start many processes, each of which would compile the source where Python may not cache it.
compiled: install
	$(BIN)/python -m compileall -q src tests

test: lint compiled
	$(PYTEST)

test-all: lint compiled test-kernels
	$(PYTEST) --all

$(VENV)/kernels: Makefile | install
	$(BIN)/pip install --quiet --upgrade --target $@ $(KERNELS)
	touch $@

# The Triton kernels, with no GPU: in Triton's interpreter, and compiled for three GPUs.
test-kernels: $(VENV)/kernels
	PYTHONPATH="$(abspath $<)" $(PYTEST) tests/fused

# Opens our outputs in servers that are installed elsewhere. docs/serving.md says how to set them up.
define SERVERS_HELP
name a server, or both:
  make test-servers VLLM=<its virtual environment, or its Python>
  make test-servers LLAMA_CPP=<the folder with llama-server> CONVERTER=<convert_hf_to_gguf.py> CONVERTER_PYTHON=<a virtual environment with its requirements>
See docs/serving.md
endef
ifneq ($(filter test-servers,$(MAKECMDGOALS)),)
$(if $(VLLM)$(LLAMA_CPP),,$(error $(SERVERS_HELP)))
$(if $(LLAMA_CPP),$(if $(and $(CONVERTER),$(CONVERTER_PYTHON)),,$(error $(SERVERS_HELP))))
$(foreach name,VLLM LLAMA_CPP CONVERTER CONVERTER_PYTHON,$(if $($(name)),$(if $(wildcard $($(name))),,$(error $(name)=$($(name)) does not exist))))
endif

test-servers: install
	$(foreach name,VLLM LLAMA_CPP CONVERTER CONVERTER_PYTHON,SHARDWRIGHT_TEST_$(name)="$(wildcard $($(name)))") \
		$(BIN)/pytest --timeout 900 tests/servers $(if $(ONLY),-k "$(ONLY)")

# The self-test and a short set of tests, on the oldest and on the newest releases that the package allows.
RELEASES_oldest := torch==2.11.0 transformers==5.17.0
RELEASES_newest := --upgrade torch transformers
SHORT_SET := tests/accelerator/test_{rules,layouts,costs,commands,kernels}.py tests/runtime/test_private.py \
	tests/kernels tests/families tests/checkpoint/test_state.py tests/models/test_{loading,saving}.py

test-versions: test-versions-oldest test-versions-newest

test-versions-%: SHELL := bash
test-versions-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $(RELEASES_$*) --editable '.[dev]'
	.venv-$*/bin/shardwright check
	.venv-$*/bin/pytest --numprocesses 2 --dist loadfile $(SHORT_SET)
	.venv-$*/bin/pytest --all tests/families/test_probes.py

# It uses $(PYTHON) as it is, and needs no network. For example: make gpu PARTS="check speed"
gpu:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu wheels/*.whl)
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(PARTS)

# Run it where there is a network, for a GPU host whose Python has torch, transformers, peft and pytest but not these.
HOST_PYTHON ?= 3.12
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(HOST_PYTHON) \
	$(addprefix --platform manylinux,_2_28_x86_64 _2_24_x86_64 _2_17_x86_64 2014_x86_64)

gpu-wheels:
	rm -rf wheels
	$(DOWNLOAD) greenlet pydantic loguru
	$(DOWNLOAD) --no-deps compressed-tensors fla-core einops liger-kernel

# For example: make bench BENCH="quantizing --text wikitext-2-raw"
bench: install $(VENV)/kernels
	$(BIN)/python -m benchmarks $(BENCH)
