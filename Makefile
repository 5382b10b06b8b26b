PYTHON ?= python3
VENV ?= .venv
KIDGLOVE_PEERS ?= .peers
KERNEL_TESTS ?= tests/conformance

.PHONY: demo test test-kernel test-layers fuzz soak lint bench peers

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q -n 3 --dist worksteal

test-kernel: $(VENV)/installed
	$(VENV)/bin/python tests/kernel/boot.py $(KERNEL_TESTS)

test-layers: $(VENV)/installed
	KIDGLOVE_TEST_ALL=1 PYTHONPATH=tests $(VENV)/bin/python -m pytest -q -p defences.switch_off -rxs \
		tests/conformance tests/defences tests/backends/test_native.py tests/network/test_routes.py

fuzz: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --upgrade --target build/atheris 'atheris>=3,<4'
	PYTHONPATH=build/atheris $(VENV)/bin/python fuzz/run.py $(FUZZ)

soak: $(VENV)/installed
	PYTHONPATH=tests $(VENV)/bin/python -m faults.soak

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/installed
	env -u PYTHONDONTWRITEBYTECODE $(VENV)/bin/python benchmarks/run.py

# As a user would install it: from a wheel, compiled, without the development tools.
.venv-demo/installed: pyproject.toml $(shell find src -name '*.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet .
	touch $@

# uv is far quicker, but does not read pip's settings, such as a mirror.
$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c requirements-dev.txt uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python -r requirements-dev.txt -e . \
		|| $(VENV)/bin/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

# The agents that the tests run, and the rivals of `make bench`.
# srt also needs the system's bubblewrap, socat and ripgrep.
peers:
	npm install --prefix $(KIDGLOVE_PEERS) --silent --save-exact \
		@anthropic-ai/claude-code@2.1.358 @anthropic-ai/sandbox-runtime@0.0.78 @openai/codex@0.177.3
