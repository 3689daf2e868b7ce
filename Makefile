# make            compile one kernel per op and, given a GPU, run it
# make generate   write the catalog's sources and bindings, and refresh the sample in generated/
# make build      compile the catalog into a bundle; for sm90, also the CuTe DSL kernels
# make docs       build the manual and the API reference into build/docs
# make test-vllm  test the vLLM plug-in against vLLM's own classes, with or without a GPU
# make test, lint, bench, clean
#
# ARCH=sm90       the target of generate and build, or all
# OUT=folder      where generate, build, docs and bench write
# ARGS="..."      more arguments for the command behind a target, such as name patterns
# PYTHON=python3  use a Python that already has the packages, and set nothing up

ARCH ?= sm90
VENV ?= .venv
# Versions for the environment that make sets up. The package itself takes wider ranges.
PINS ?= torch==2.13.0
VLLM_PINS ?= vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9 apache-tvm-ffi==0.1.11

ifeq ($(origin PYTHON),undefined)
PYTHON := $(VENV)/bin/python
READY := $(VENV)/.ready
VLLM_READY := $(VENV)/.vllm-ready
endif

# Between them these have every schedule.
SAMPLED := sm80 sm90 sm100 sm120
TO_OUT := $(if $(OUT),--out "$(OUT)")
LINT_IMPORTS := from importlinter.cli import lint_imports_command as main; main()
CLANG_FORMAT := from clang_format import clang_format as main; main()
HAS_DSL := from cutegen.runtime import dsl_compiler; dsl_compiler.find()
HEADERS := $(wildcard cutegen/templates/include/cutegen/*.cuh cutegen/templates/include/cutegen/*/*.cuh cutegen/templates/include/cutegen/*/*.h)

.PHONY: run generate build test test-vllm lint docs bench clean

run: $(READY)
	$(PYTHON) -m benchmarks.first_run

generate: $(READY)
	$(PYTHON) -m cutegen generate --arch $(ARCH) $(TO_OUT) $(ARGS)
ifeq ($(OUT)$(ARGS),)
	for arch in $(SAMPLED); do \
	  $(PYTHON) -m cutegen generate --arch $$arch --sample --out generated/$$arch || exit; \
	done
	$(PYTHON) -m cutegen generate --language dsl --sample --out generated/dsl
endif

build: $(READY)
	$(PYTHON) -m cutegen build --arch $(ARCH) $(TO_OUT) $(ARGS)
ifeq ($(filter-out sm90 all,$(ARCH))$(filter-out --strict,$(ARGS)),)
	@if $(PYTHON) -c "$(HAS_DSL)" 2>/dev/null; then \
	  $(PYTHON) -m cutegen build --add --language dsl --arch $(ARCH) $(TO_OUT) $(ARGS); \
	else echo "the bundle has no CuTe DSL kernels; they need: pip install '.[dsl]'"; fi
endif

test: $(READY)
	$(PYTHON) -m pytest $(ARGS)

test-vllm: $(VLLM_READY)
	$(PYTHON) -m pytest tests/vllm_plugin $(ARGS)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "$(LINT_IMPORTS)"
	$(PYTHON) -c "$(CLANG_FORMAT)" --dry-run --Werror $(HEADERS)

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(PYTHON) -m mkdocs build $(if $(OUT),--site-dir "$(OUT)") $(ARGS)

bench: $(READY)
	$(PYTHON) -m benchmarks $(TO_OUT) $(ARGS)

clean:
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.ready: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PINS) --editable '.[dev]'
	touch $@

$(VENV)/.vllm-ready: $(VENV)/.ready tests/vllm_plugin/requirements.txt
	$(VENV)/bin/python -m pip install --quiet $(PINS) --requirement tests/vllm_plugin/requirements.txt
	$(VENV)/bin/python -m pip install --quiet --no-deps $(VLLM_PINS)
	touch $@
