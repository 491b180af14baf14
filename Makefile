# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
NATIVE_SOURCES := CMakeLists.txt $(shell find src -name '*.cpp' -o -name '*.h')
STOCK_TARGETS := sm_80 sm_90 sm_100 gfx90a gfx942 gfx950
STAND_INS := gfx942 pvc Ascend910B4
# The status when a stage was not checked, as Ascend's memory plan is without Huawei's CANN.
INCOMPLETE := 3

.PHONY: demo test judges check check-vendors stand-ins lint format clean

demo: $(INSTALLED)
	$(BIN)/polykernel compare $(ARGS)

test: lint judges
	$(BIN)/python -m pytest $(ARGS) --numprocesses auto --maxprocesses 8

# Two releases of Hugging Face's `kernels`. Each has a folder of its own, which only its tests' processes see.
judges: $(VENV)/judges/0.16/installed $(VENV)/judges/newest/installed

$(VENV)/judges/0.16/installed: JUDGE = kernels==0.16.2 kernels-data==0.16.2
$(VENV)/judges/newest/installed: JUDGE = kernels==0.19.3
$(VENV)/judges/%/installed: Makefile | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) $(JUDGE)
	touch $@

# Compiles every Triton kernel for chips that are not here.
check: $(STOCK_TARGETS:%=compile-%)

# Runs every sample in Triton's interpreter, under other vendors' plans.
stand-ins: $(STAND_INS:%=interpret-%)

compile-%: $(INSTALLED)
	$(BIN)/polykernel check --target $*

interpret-%: $(INSTALLED)
	$(BIN)/polykernel verify --target $* --dtype bf16

# Each vendor's Triton takes the same import name, and so needs an environment of its own.
check-vendors: $(VENV)-intel/installed $(VENV)-ascend/installed
	$(VENV)-intel/bin/python -m polykernel check --target pvc
	$(VENV)-ascend/bin/python -m polykernel check --target Ascend910B1 Ascend910B4 || test $$? = $(INCOMPLETE)

$(VENV)-intel/installed: PACKAGES = --pre triton-xpu==3.3.0b1
$(VENV)-ascend/installed: PACKAGES = triton-ascend==3.2.0 pybind11
$(VENV)-%/installed: $(INSTALLED)
	$(BIN)/python tools/make_vendor_venv.py $(@D) $(PACKAGES)
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) $(VENV)-intel $(VENV)-ascend build dist

$(INSTALLED): pyproject.toml tools/make_venv.py $(NATIVE_SOURCES)
	$(PYTHON) tools/make_venv.py $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
