# Every target sets up what it needs, in a virtual environment under .venvs/.
PYTHON ?= python3
JOBS ?= 2
SOURCES = arraysample kernels tests benchmarks examples tools
CORE_TESTS = $(addprefix tests/,kernels/test_kernels.py kernels/test_entries.py samplers buffers arrays/test_interop.py \
	$(addprefix contracts/test_,state.py checkpoint.py streams.py memory.py released.py) \
	$(addprefix batching/test_,collate.py collate_inverse.py packer.py sequences.py))

.PHONY: demo test lint test-oldest test-install bench bench-ray ptx ptx-check reference clean
.PRECIOUS: .venvs/%/ready

demo: .venvs/run/ready
	.venvs/run/bin/python -m arraysample $(ARGS)

# Raising from a trace function corrupts the interpreter's record of the exception being handled, so the
# test of interrupts gets a process of its own.
INTERRUPTS = tests/contracts/test_interrupts.py

test: .venvs/dev/ready
	.venvs/dev/bin/python -m pytest -n $(JOBS) --dist loadfile --ignore $(INTERRUPTS) $(ARGS)
	$(if $(ARGS),,.venvs/dev/bin/python -m pytest $(INTERRUPTS))

lint: .venvs/dev/ready
	.venvs/dev/bin/ruff check $(SOURCES)
	.venvs/dev/bin/ruff format --check $(SOURCES)
	.venvs/dev/bin/mypy

test-oldest: .venvs/oldest/ready
	.venvs/oldest/bin/python -m pytest -n $(JOBS) --dist loadfile --core $(CORE_TESTS)

test-install: .venvs/dev/ready
	tools/check_install.sh $(CURDIR)/.venvs/dev/bin/python

bench: .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks $(ARGS)

bench-ray: .venvs/dev/ready
	.venvs/dev/bin/python -m benchmarks sharded $(ARGS)

ptx: .venvs/ptx/ready
	.venvs/ptx/bin/python -m tools.build_ptx

ptx-check: .venvs/ptx/ready
	.venvs/ptx/bin/python -m tools.build_ptx --check

reference: .venvs/dev/ready
	.venvs/dev/bin/python -m tools.reference
	.venvs/dev/bin/python -m tools.stubs

clean:
	rm -rf .venvs build dist *.egg-info

.venvs/%/ready: requirements/%.txt requirements/run.txt
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install --quiet -r $<
	touch $@
