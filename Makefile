# Every target makes the virtual environment it needs and builds in place. The environment also
# sees the packages of $(PYTHON), so an installed torch is used as it is, with no network.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.10
PYTEST_FLAGS ?= -q
DIST ?= dist

# Build for this machine's GPUs only, and without CUDA if it has none.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]' | sort -u)
export TORCH_CUDA_ARCH_LIST ?= $(GPUS)
export TORCHPQ_CUDA ?= $(if $(GPUS),1,0)
# Resolved before the environment joins PATH, where "python3" would find the environment's own.
override PYTHON := $(shell $(PYTHON) -c "import sys; print(sys.executable)")
export PATH := $(abspath $(VENV))/bin:$(PATH):$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")

PACKAGES_build := "$(TORCH)" numpy tqdm "setuptools>=77" ninja "pybind11>=2.12"
PACKAGES_demo := opencv-python-headless scikit-image
PACKAGES_test := pytest pytest-xdist hypothesis safetensors
PACKAGES_faiss := faiss-cpu
PACKAGES_wheel := build auditwheel patchelf
PACKAGES_slow := transformers accelerate cmake matplotlib $(PACKAGES_wheel)
PACKAGES_lint := ruff==0.17.8 mypy==2.5.0 types-tqdm clang-format==23.1.5 clang-tidy==23.1.7

RUN := $(VENV)/bin/python
SOURCES = $(shell find csrc tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
INCLUDES = $(shell $(RUN) -c "import pybind11, sysconfig, torch; \
	print('', torch.__path__[0] + '/include', pybind11.get_include(), sysconfig.get_path('include'), sep=' -isystem')")

.PHONY: build demo test test-slow wheel sanitize sanitize-cpu sanitize-cuda lint clean faiss
.NOTPARALLEL:

build: $(VENV)/has-build
	$(RUN) setup.py -q build_ext --inplace

demo: build $(VENV)/has-demo
	$(RUN) -m examples.demo

# Workers share the cores, so their idle threads must not spin. Each also takes memory on a GPU.
# Without one, merely skipping its tests would take 20 seconds.
test: build $(VENV)/has-demo $(VENV)/has-test faiss
	OMP_WAIT_POLICY=passive $(RUN) -m pytest -n logical --maxprocesses 4 --dist worksteal \
		$(if $(GPUS),,-m "not cuda") $(PYTEST_FLAGS)

test-slow: build $(VENV)/has-demo $(VENV)/has-test $(VENV)/has-slow faiss
	$(RUN) -m pytest -m slow $(PYTEST_FLAGS)

# The sdist, and a wheel built from it. torch's libraries stay out, as `import torch` loads them.
wheel: $(VENV)/has-build $(VENV)/has-wheel
	$(RUN) -m build --no-isolation --outdir $(DIST)
	$(RUN) -m auditwheel repair --exclude 'libtorch*' --wheel-dir $(DIST) $(DIST)/*-linux_*.whl
	rm $(DIST)/*-linux_*.whl

sanitize: sanitize-cpu $(if $(GPUS),sanitize-cuda)

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize-cpu: $(VENV)/has-build $(VENV)/has-test
	TORCHPQ_CUDA=0 CXXFLAGS="$(SANITIZERS) -O1 -g1" LDFLAGS="$(SANITIZERS)" \
		$(RUN) setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(RUN) -m pytest tests/ops -m "not cuda" --capture=sys -o pythonpath="build/sanitize/lib tests" $(PYTEST_FLAGS)

# Without torch's cache, each tensor is an allocation of its own. initcheck must also watch torch's
# kernels write the inputs.
sanitize-cuda: build $(VENV)/has-test
	set -e; for tool in "memcheck --kernel-name kns=torchpq" "racecheck --kernel-name kns=torchpq" initcheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --print-limit 5 --tool $$tool \
			$(RUN) -m pytest tests/ops/test_cuda_paths.py::test_path $(PYTEST_FLAGS); \
	done

lint: $(VENV)/has-build $(VENV)/has-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	clang-format --dry-run --Werror $(SOURCES)
	find csrc -name '*.cpp' | xargs -P $$(nproc) -I{} clang-tidy --quiet --warnings-as-errors='*' {} \
		-- -std=c++20 -Icsrc -DTORCH_TARGET_VERSION=0x020a000000000000 $(INCLUDES)

clean:
	rm -rf build dist torchpq/*.so

faiss: $(VENV)/has-build
	@PIP_RETRIES=1 $(MAKE) -s $(VENV)/has-faiss || echo "Faiss could not be installed: its tests will be skipped."

$(VENV)/has-%: Makefile | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install -q --disable-pip-version-check $(PACKAGES_$*)
	@touch $@

# --system-site-packages would miss the packages of a $(PYTHON) that is itself in a virtual environment.
$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv --without-pip $(VENV)
	$(PYTHON) -c "import sys; print('import site', *(f'site.addsitedir({p!r})' for p in sys.path if p.endswith('-packages')), sep='; ')" \
		> $$(echo $(VENV)/lib/python*/site-packages)/inherited.pth
	$(RUN) -m pip --version >/dev/null 2>&1 || $(RUN) -m ensurepip
