# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
MARKS ?= not slow
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
NATIVE_SOURCES := CMakeLists.txt $(shell find src -name '*.cpp' -o -name '*.h')
STOCK_TARGETS := sm_80 sm_90 sm_100 gfx90a gfx942 gfx950 sm_75
MORE_TARGETS := sm_70 sm_86 sm_89 sm_120 gfx1100 gfx1201
INTERPRETED_TARGETS := gfx942 pvc Ascend910B4
ONEAPI := $(VENV)-oneapi
INTEL_DRIVER := /usr/bin/ocloc /usr/include/level_zero/ze_api.h
EMULATOR := /usr/bin/aarch64-linux-gnu-g++ /usr/bin/qemu-aarch64
# Debian's packages, which need root.
APT_INSTALL := apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends
# The status when a stage was not checked, as Ascend's memory plan is without Huawei's CANN.
INCOMPLETE := 3

.PHONY: demo install test test-all test-intel judges emulator intel-toolchain
.PHONY: check check-all check-vendors stand-ins lint format clean

demo: $(INSTALLED)
	$(BIN)/polykernel compare --job full --batch 2 --seconds 1 --tokens 17 $(ARGS)
	$(BIN)/polykernel compare --job padded --seconds 1 --tokens 17 $(ARGS)

install: $(INSTALLED)

test: lint judges
	$(BIN)/python -m pytest $(ARGS) -m "$(MARKS)" --numprocesses auto --maxprocesses 8 --dist worksteal

# All that CI runs when everything has changed. A backend or tool that cannot run is a failure.
test-all: export POLYKERNEL_REQUIRE_BACKENDS = 1
test-all: export POLYKERNEL_REQUIRE_EMULATOR = 1
test-all: export POLYKERNEL_REQUIRE_JUDGES = 1
test-all: emulator
	$(MAKE) --jobs 2 --output-sync check
	$(MAKE) test MARKS=
	$(MAKE) test-intel

# The NEON kernels are cross-compiled and run under QEMU.
emulator: $(EMULATOR)

$(EMULATOR) &:
	$(APT_INSTALL) g++-aarch64-linux-gnu qemu-user > /dev/null

# Two releases of Hugging Face's `kernels`, an older TRL, and DeepSpeed. Each has a folder of its own, which only
# its tests' processes see.
judges: $(VENV)/judges/0.16/installed $(VENV)/judges/newest/installed
judges: $(VENV)/judges/trl/installed $(VENV)/judges/deepspeed/installed

$(VENV)/judges/0.16/installed: JUDGE = kernels==0.16.2 kernels-data==0.16.2
$(VENV)/judges/newest/installed: JUDGE = kernels==0.19.3
$(VENV)/judges/trl/installed: JUDGE = trl==1.7.0
$(VENV)/judges/deepspeed/installed: JUDGE = deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
$(VENV)/judges/%/installed: Makefile | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) $(JUDGE)
	touch $@

# Runs the SYCL kernels and the SPIR-V runtime with no GPU, under two releases of oneAPI.
test-intel: judges intel-toolchain
	POLYKERNEL_ONEAPI=$(ONEAPI) POLYKERNEL_INTEL_TRITON=$(VENV)-intel \
		$(BIN)/python -m pytest tests/intel $(ARGS) --numprocesses auto --maxprocesses 4

intel-toolchain: $(ONEAPI)/2025.3/installed $(ONEAPI)/2026.0/installed $(VENV)-intel/installed $(INTEL_DRIVER)

# The compiler, and the Level Zero loader with its validation layer.
$(ONEAPI)/2025.3/installed:
	@command -v micromamba > /dev/null || { echo "make test-intel needs micromamba on the PATH" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(abspath $(@D))" --override-channels --channel conda-forge \
		dpcpp_impl_linux-64=2025.3.2 level-zero=1.33.1
	touch $@

# The runtime alone, from the wheels that torch's XPU build depends on.
$(ONEAPI)/2026.0/installed: | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --ignore-installed --prefix $(@D) \
		intel-sycl-rt==2026.0.0 intel-opencl-rt==2026.0.0
	touch $@

$(INTEL_DRIVER) &:
	$(APT_INSTALL) intel-opencl-icd libze-dev > /dev/null

# Compiles every Triton kernel for chips that are not here. OPERATORS narrows it.
check: $(STOCK_TARGETS:%=compile-%)

# Also for the cards that CI has no time for.
check-all: check $(MORE_TARGETS:%=compile-%)

# Runs every sample in Triton's interpreter, under other vendors' plans.
stand-ins: $(INTERPRETED_TARGETS:%=interpret-%)

compile-%: $(INSTALLED)
	$(BIN)/polykernel check --target $* $(OPERATORS:%=--operator %)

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
	rm -rf $(VENV) $(VENV)-intel $(VENV)-ascend $(ONEAPI) build dist

# With --jobs 2, the dependencies download while the C++ compiles.
$(INSTALLED): $(VENV)/has-dependencies $(VENV)/has-polykernel
	touch $@

$(VENV)/has-dependencies: pyproject.toml tools/install_torch.py tools/requirements.py | $(BIN)/pip
	$(PYTHON) tools/install_torch.py $(VENV)
	$(BIN)/python -m pip install --quiet "tomli; python_version < '3.11'"
	$(BIN)/python tools/requirements.py > $(VENV)/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement $(VENV)/requirements.txt
	touch $@

$(VENV)/has-polykernel: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
