# docs/internals/testing.md describes these targets and their variables.

# The GPU tests install nothing, so they take the environment that is there.
GPU_PYTHON := $(or $(PYTHON),python3)
PYTHON ?= $(or $(shell bash scripts/find_python.sh),$(error Pass PYTHON=/path/to/python3))
VENV ?= .venv
JAX ?= pinned
FLAX ?= yes
PYTEST_ARGS ?=
PREBUILT ?=
MAXTEXT_ARGS ?=
GPU_SECONDS ?= 570
# A launch keeps about three cores busy, and all launches take turns on the card.
GPU_WORKERS ?= $(shell cores=$$(OMP_NUM_THREADS= nproc); echo $$((cores < 15 ? cores / 3 : 5)))

# uv compiles no bytecode. Without its cache, each process that a test starts would compile JAX.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := $(sort pyproject.toml CMakeLists.txt $(shell find cmake ffi kernels tests/gpu/native \
	-type f \( -path 'cmake/*' ! -name '*.pyc' -o -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \)))
WITH_RIG := --config-settings=cmake.define.JAX_OVERLAP_STREAMS_RIG=ON
FORMATTED_SOURCES := $(shell find ffi kernels tests \
	-type f \( -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \))
# After a change to this list, run `make pins`.
ALL_EXTRAS := examples,interop,lint,preview,test
INSTALLED := $(VENV)/.installed-$(firstword $(shell echo '$(JAX) $(FLAX) $(ALL_EXTRAS)' | cksum))
SPIN := build/bin/spin
STAGE := build/test-gpu

ifeq ($(FLAX),no)
EXTRAS := test
LEFT_OUT := --ignore tests/layers --ignore tests/examples --ignore tests/gpu/test_examples.py \
	--ignore tests/gpu/test_rewrite.py \
	$(foreach page,layers converting experts, \
		--deselect 'tests/project/test_documented_code.py::test_the_code_of_a_page_runs[guide/$(page).md]')
else
EXTRAS := $(ALL_EXTRAS)
LEFT_OUT :=
endif

PYTEST = $(VENV)/bin/pytest -n auto --maxprocesses 8 --dist loadfile --durations 10 -rfEs $(LEFT_OUT)

.PHONY: demo test test-slow test-every-jax lint spin cuda-plugin pins raise-pins test-gpu test-gpu-long \
	prebuilt test-install test-reference maxtext maxtext-rehearse maxtext-train hidden-values clean

demo: $(INSTALLED) cuda-plugin
	$(VENV)/bin/jax-overlap launch -n 2 examples/quickstart.py

cuda-plugin: $(INSTALLED)
	@driver=$$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || exit 0; \
	if [ "$${driver%%.*}" -ge 580 ]; then cuda=cuda13; else cuda=cuda12; fi; \
	echo "Installing JAX's $$cuda plugin"; \
	$(VENV)/bin/pip install --quiet \
		"jax[$$cuda]==$$($(VENV)/bin/python -c 'import jax; print(jax.__version__)')"

test: $(INSTALLED) spin
	$(PYTEST) -m 'not slow and not gpu and not reference' $(PYTEST_ARGS)

test-slow: $(INSTALLED) spin
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-every-jax: $(INSTALLED)
	$(PYTEST) -m 'every_jax and not gpu and not reference' $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run -Werror $(FORMATTED_SOURCES)
	$(VENV)/bin/mypy

# The model's tests deal with a missing Spin. PyPI has another program of that name.
spin:
	@test -x $(SPIN) || spin -V 2>/dev/null | grep -q '^Spin Version' || \
		sh scripts/fetch_spin.sh $(SPIN) || echo "Spin could not be fetched; see docs/internals/testing.md" >&2

pins:
	$(PYTHON) scripts/pins.py $(ALL_EXTRAS)

raise-pins:
	$(PYTHON) scripts/pins.py $(ALL_EXTRAS) --raise

# The install is editable, so a change to the Python sources does not repeat it.
$(INSTALLED): $(NATIVE_SOURCES) pins.txt | $(VENV)/bin/python
	@rm -f $(VENV)/.installed*
	@$(VENV)/bin/python scripts/install.py $(EXTRAS) '$(JAX)'
	touch $@

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is older than Python 3.11; pass PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --without-pip $(VENV)

# The tests run in a folder that holds the built package and a copy of everything else, so that
# neither pytest nor a worker can import the source folder in its place.
test-gpu:
	@gpus=$$($(GPU_PYTHON) -I jax_overlap/_launch/count_gpus.py) || exit; \
	case $$gpus in 0*) echo "make test-gpu needs a GPU, and$${gpus#0}; use make test" >&2; exit 1;; esac
	rm -rf $(STAGE) && mkdir -p $(STAGE)
ifeq ($(PREBUILT),)
	$(GPU_PYTHON) -m pip install --no-index --no-deps --no-build-isolation --target $(STAGE) $(WITH_RIG) .
else
	@sha256sum $(NATIVE_SOURCES) | diff $(PREBUILT)/sources.sha256 - || \
		{ echo "$(PREBUILT) was built from other sources; run make prebuilt again" >&2; exit 1; }
	cp -R $(PREBUILT)/. $(STAGE) && chmod +x $(STAGE)/bin/streams_rig
	find $(STAGE)/jax_overlap -type f ! -name '*.so' -delete
	tar -c --exclude='*.so' --exclude=__pycache__ jax_overlap | tar -x -C $(STAGE)
endif
	tar -c --exclude=__pycache__ $(wildcard benchmarks docs examples ffi kernels tests *.md *.toml) | \
		tar -x -C $(STAGE)
	cd $(STAGE) && PYTHONPATH=$$PWD$${PYTHONPATH:+:$$PYTHONPATH} \
		JAX_OVERLAP_STREAMS_RIG=$$PWD/bin/streams_rig PYTHONUNBUFFERED=1 \
		bash '$(CURDIR)/scripts/test_gpu.sh' \
		$(if $(findstring /,$(GPU_PYTHON)),$(abspath $(GPU_PYTHON)),$(GPU_PYTHON)) \
		$(GPU_SECONDS) $(GPU_WORKERS) $(PYTEST_ARGS)

# Most of these keep the card busy, so they gain nothing from running side by side.
test-gpu-long: GPU_SECONDS = 600
test-gpu-long: GPU_WORKERS = 1
test-gpu-long:
	$(MAKE) test-gpu GPU_SECONDS=$(GPU_SECONDS) GPU_WORKERS=$(GPU_WORKERS) \
		PYTEST_ARGS='-m long $(PYTEST_ARGS)'

# Builds on a machine without a GPU what `make test-gpu PREBUILT=build/prebuilt` runs on one.
prebuilt:
	rm -rf build/prebuilt && mkdir -p build/prebuilt
	sha256sum $(NATIVE_SOURCES) > build/prebuilt/sources.pending
	$(PYTHON) scripts/prebuilt.py build/prebuilt
	mv build/prebuilt/sources.pending build/prebuilt/sources.sha256

test-install:
	$(PYTHON) tests/project/check_install.py

# Installing the extra through the project would compile it again.
test-reference: $(INSTALLED)
	$(VENV)/bin/pip install --quiet $$(sed -n 's/^reference = \["\(.*\)"\]$$/\1/p' pyproject.toml)
	$(VENV)/bin/pytest -m reference -rP tests/examples/test_reference.py $(PYTEST_ARGS)

# MaxText's own requirements are for the cloud and for data, which these targets do not need.
build/maxtext/.installed: benchmarks/maxtext.txt | $(INSTALLED)
	$(VENV)/bin/pip install --quiet --upgrade --no-deps --target build/maxtext -r $<
	touch $@

maxtext: $(INSTALLED) build/maxtext/.installed
	PYTHONPATH=build/maxtext $(VENV)/bin/python benchmarks/maxtext_rewrite.py $(MAXTEXT_ARGS)

hidden-values: $(INSTALLED) build/maxtext/.installed
	PYTHONPATH=build/maxtext $(VENV)/bin/python benchmarks/hidden_values.py $(MAXTEXT_ARGS)

maxtext-rehearse: $(INSTALLED) cuda-plugin build/maxtext/.installed
	PYTHONPATH=build/maxtext $(VENV)/bin/python benchmarks/maxtext_rehearse.py $(MAXTEXT_ARGS)

maxtext-train: $(INSTALLED) cuda-plugin build/maxtext/.installed
	PYTHONPATH=build/maxtext $(VENV)/bin/python benchmarks/maxtext_train.py $(MAXTEXT_ARGS)

clean:
	rm -rf build dist $(VENV)
