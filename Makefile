PYTHON ?= python3
BIN := .venv/bin
# The oldest generator we support: its code loads on every later protobuf runtime.
PROTOC := .venv/protoc/bin/python -m grpc_tools.protoc
QUICK := base model request routing planner cluster store shards/versions fanout/test_batcher.py \
	fanout/test_deadlines.py client/test_throttle.py transport/test_frames.py \
	compatibility/test_released_plans.py project/test_layout.py native/test_rows.py \
	native/test_bags.py local/test_demand.py
NATIVE := service/hatch_build.py $(wildcard service/shardbag/native/*.[ch])

.PHONY: demo test test-quick lint format protos bench bench-triton soak test-deploy gpu-check

demo: .venv/.installed
	$(BIN)/shardbag demo

test: .venv/.installed-dev .venv/protoc/.installed
	$(BIN)/pytest --numprocesses=3 --dist=loadfile -m 'not heavy'

# The tests of logic that start few processes or none.
test-quick: .venv/.installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(addprefix tests/,$(QUICK))

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.compare

bench-triton: .venv/triton/.installed
	$(BIN)/python -m benchmarks.compare --triton

# It needs HAProxy and SeaweedFS, which the deployment tests' script installs.
soak: .venv/.installed-dev
	tests/deploy/run --version
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m benchmarks.soak

test-deploy: .venv/.installed-dev
	tests/deploy/run
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m heavy

# Installs nothing: it is for a GPU machine, which may have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

protos: .venv/protoc/.installed
	$(PROTOC) -I protos --python_out=service --pyi_out=service protos/shardbag/v1/*.proto
	$(PROTOC) -Ishardbag/v1/kserve=protos/kserve --python_out=service --pyi_out=service \
		protos/kserve/inference.proto

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[cpu]'
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	$(BIN)/pip install --quiet --editable '.[cpu,parquet,s3,tracing]' --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0 triton==3.6.0
	touch $@

.venv/protoc/.installed: | $(BIN)/python
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet grpcio-tools==1.71.0
	touch $@

# PyTriton needs an older NumPy and protobuf. The link, made last, lends it our torch and TorchRec.
.venv/triton/.installed: | .venv/.installed-dev
	$(PYTHON) -m venv --clear .venv/triton
	.venv/triton/bin/pip install --quiet nvidia-pytriton==0.7.0 'numpy<2'
	for site in .venv/triton/lib/python*/site-packages; do \
		echo "import site; site.addsitedir('$(CURDIR)/.venv/$${site#.venv/triton/}')" >$$site/ours.pth; \
	done
	touch $@
