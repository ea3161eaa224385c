PYTHON ?= python3
PYTEST_ARGS ?=
IMAGES_ARGS ?=
BIN := .venv/bin
# On Linux, PyTorch's usual build (`cuda`) brings gigabytes of libraries that only a GPU uses.
TORCH ?= $(shell test "$$(uname)" = Linux && ! command -v nvidia-smi > /dev/null && echo cpu || echo cuda)

.PHONY: demo test gpu images broker flink

demo: .venv/.installed  ## Stream a simulated mixed fleet through Beam, in one process and with no training
	$(BIN)/dts-stream demo

test: .venv/.installed-test  ## Run the tests; pass options as PYTEST_ARGS="-m flink"
	$(BIN)/python -m pytest $(PYTEST_ARGS)

gpu:  ## The GPU's tests and benchmark, in the Python at hand; see docs/speed.md for what it needs
	$(PYTHON) -m pytest --noconftest tests/model/test_gpu.py
	$(PYTHON) -m benchmarks.speed model scaling

images: .venv/.installed-test  ## As root: build each image on stand-in bases, and run the job from it
	$(BIN)/python -m tests.deploy.images --build-arg TORCH=$(TORCH) $(IMAGES_ARGS)

# The next two need Java and Maven, but none of the Python dependencies.
broker:  ## A throwaway Kafka on 127.0.0.1:9092, until Ctrl-C
	@exec $(PYTHON) -m dts_stream.jvm.broker

flink:  ## Fetch the jars with which `dts-stream run --runner flink` starts a local Flink
	@$(PYTHON) -m dts_stream.jvm.flink

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv || { rm -f $@; false; }

# pip keeps a PyTorch that is there already. uv knows where PyTorch publishes its other builds.
.venv/.torch: | $(BIN)/python
ifneq ($(TORCH),cuda)
	$(BIN)/python -m pip install --quiet uv==0.14.0 \
	  && $(BIN)/uv pip install --python $(BIN)/python --torch-backend $(TORCH) torch \
	  || echo "PyTorch's $(TORCH) build is out of reach, so pip will fetch the larger, usual one."
endif
	@touch $@

.venv/.installed: pyproject.toml | .venv/.torch
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/.installed-test: pyproject.toml | .venv/.torch
	$(BIN)/python -m pip install --editable '.[test]'
	@touch $@ .venv/.installed
