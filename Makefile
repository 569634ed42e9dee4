# These need Python 3.11 or later. All but test-torch and the two for GPUs set up .venv first.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-all test-clusters test-torch test-newest gpu-wheels gpu-check lint experiment bench soak simulate

demo: .venv/core
	$(BIN)/samestep drill --nproc-per-node 4 examples/train_gpt.py

test: SELECTION := -m quick
test-long: SELECTION := -m "not quick and not thorough"
test-long test-all: .venv/llama4
test test-long test-all: .venv/installed
	$(BIN)/python -m compileall -q src tests benchmarks  # hundreds of processes are about to import it
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(SELECTION)

test-clusters: .venv/installed  # part of `test-long`; .ci/install-clusters installs what it needs
	$(BIN)/pytest tests/clusters/test_kubernetes.py tests/clusters/test_slurm.py

TORCH ?= 2.14.1
test-torch: export PYTHONDONTWRITEBYTECODE :=
test-torch:  # what depends on the release of torch or Python, in an environment of its own; only what it imports is compiled
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/pip install --quiet --no-compile torch==$(TORCH) pytest pytest-timeout pytest-xdist hypothesis --editable .
	.venv-torch-$(TORCH)/bin/pytest --numprocesses 2 tests/e2e/test_releases.py tests/unit/test_unattached.py \
		tests/unit/test_torch_caches.py \
		tests/e2e/test_scripts.py::test_every_collective_goes_through_our_groups_and_survives_a_kill \
		tests/e2e/test_torchrun.py::test_environment_logs_and_console_match \
		tests/unit/test_command_line.py::test_each_torchrun_flag_parses_as_in_torch

test-newest: .venv/newest/installed  # the integrations whose framework has a later release than constraints.txt
	PYTHONPATH=$(CURDIR)/.venv/newest/site-packages $(BIN)/pytest --numprocesses 2 \
		'tests/e2e/test_trainers.py::test_hugging_face_ends_with_the_same_bits[ddp]' \
		'tests/e2e/test_framework_releases.py::test_the_installed_release_is_a_tested_one_and_has_every_seam[huggingface]'

GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:  # all that gpu-check needs besides torch and NumPy, for a machine with no network
	rm -rf .wheels
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .wheels .
	$(PYTHON) -m pip download --quiet --dest .wheels --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
		msgspec xxhash rich nvidia-ml-py jinja2 prometheus-client python-dateutil psutil webencodings fsspec \
		pytest pytest-timeout

gpu-check: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/.wheels/site-packages
gpu-check:  # with the torch that PYTHON has
	@if $(PYTHON) -c 'import importlib.metadata as m; m.version("samestep"), m.version("pytest")' 2>/dev/null; then :; \
	elif [ -d .wheels ]; then $(PYTHON) -m pip install --quiet --no-index --no-deps --target .wheels/site-packages .wheels/*.whl; \
	else echo "samestep and pytest are not installed; install them, or run 'make gpu-wheels' where there is a network"; exit 1; fi
	$(PYTHON) -m tests.gpu.check

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

experiment: .venv/peers
	$(BIN)/python -m benchmarks.experiment

bench: .venv/peers
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.pauses
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.reported
	$(BIN)/python -m benchmarks.age
	$(BIN)/python -m benchmarks.size  # needs root
	$(BIN)/python -m benchmarks.checkpoints sizes
	$(BIN)/python -m benchmarks.checkpoints links  # needs root and SeaweedFS
	$(BIN)/python -m benchmarks.clock  # needs root and chrony

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --gpu --faults 200
	$(BIN)/python -m benchmarks.health

simulate: .venv/installed
	$(BIN)/python -m tests.simulation.seeds 0 10000

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Llama 4 is only in this release of TorchTitan, so it stands beside the current one.
.venv/llama4: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/torchtitan-0.2.2/site-packages torchtitan==0.2.2
	touch $@

.venv/newest/installed: .venv/installed requirements-newest.txt
	rm -rf .venv/newest
	$(BIN)/pip install --quiet --no-deps --target .venv/newest/site-packages --requirement requirements-newest.txt
	touch $@

.venv/peers: .venv/llama4
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@
