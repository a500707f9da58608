# Each target sets up what it needs, in .venv (newest torch) or .venv-oldest (oldest supported).
PYTHON ?= python3
UV := .venv-uv/bin/uv
INSTALL = $(UV) pip install --quiet --python $(@D) --editable . --group dev
PYTEST := -m pytest --quiet --numprocesses=auto --maxprocesses=8

# Through the environment and unexpanded, so that any file name stays a file name.
unexport TEXT
export DEMO_TEXT := $(value TEXT)

# The workers already use every core.
test test-oldest: export OMP_NUM_THREADS := 1

.PHONY: demo test test-oldest lint notebooks gpu-report

demo: .venv/ready
	.venv/bin/python examples/finetune.py $${DEMO_TEXT:+-- "$$DEMO_TEXT"}

test: .venv/ready
	.venv/bin/python $(PYTEST)
	.venv/bin/python $(PYTEST) --route=interpreted

# What leans on private names of torch and Accelerate, on the compiler or on Triton's language.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) tests/kernels tests/nn tests/recompute \
		tests/checkpoint/test_contents.py tests/health/test_audit.py \
		tests/health/test_monitor.py::test_it_measures_compiled_blocks_and_costs_no_graph \
		tests/loops/test_parity.py tests/loops/test_save_state.py::test_so_it_is_on_two_ranks \
		tests/loops/test_launch.py::test_a_module_under_fsdp \
		tests/fusion/test_compile.py::test_with_recomputation_and_sharding \
		tests/sharding/test_hooks_and_manual_steps.py::test_manual_steps_average_over_the_ranks
	.venv-oldest/bin/python $(PYTEST) tests/kernels tests/fusion/test_modules.py --route=interpreted

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

notebooks: .venv/ready
	PATH="$(CURDIR)/.venv/bin:$$PATH" jupyter-execute --inplace examples/*.ipynb

gpu-report: .venv/ready
	.venv/bin/python -m benchmarks.gpu_report
	.venv/bin/python -m benchmarks.convergence pretrain-gpu

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL)
	touch $@

.venv-oldest/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL) 'torch==2.11.*' 'accelerate==1.15.*'
	touch $@
