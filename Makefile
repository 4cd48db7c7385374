PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
UV := .tools/bin/uv
SYNC := $(UV) sync --quiet --frozen --compile-bytecode --python $(PYTHON)

.PHONY: demo test lint bench dev

demo: $(UV)
	$(SYNC) --no-dev --inexact
	.venv/bin/podlease run examples/simulation.yaml

test: dev
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -q -n 6 --dist worksteal

lint: dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

BENCHMARKS ?= overhead startup batch_throughput meter endpoint many_jobs many_members serve_load large_store large_job \
	command_start weights_pull batch_memory batch_slots batch_many_pods batch_slow_pod estimate_accuracy openai_batch \
	simulate_scale

bench: dev
	@set -e; for name in $(BENCHMARKS); do echo "## $$name"; .venv/bin/python benchmarks/$$name.py; done

dev: $(UV)
	$(SYNC) --all-extras

$(UV):
	@test -n "$(PYTHON)" || { echo "podlease needs Python 3.11 or later on PATH"; exit 1; }
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.13,<0.14'
