# Every target sets up what it needs. Pass more flags with ARGS, as in: make bench-all ARGS="--launcher local"
PYTHON ?= python3
BIN := .venv/bin
PROTO := proto/lockstep_proto/benchmark.proto
protoc = $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTO)

.PHONY: install bench-all base-image up down test-unit test test-full lint format stubs

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q orchestrator proto services
	touch $@

bench-all: install
	$(BIN)/lockstep suite default $(ARGS)

base-image:
	docker/base-image.sh

COMPOSE = $(shell docker compose version >/dev/null 2>&1 && echo docker compose || echo docker-compose) -p lockstep -f docker/compose.yaml

up: install
	$(BIN)/lockstep backends --build --launcher docker >/dev/null
	$(COMPOSE) up --detach

down:
	LOCKSTEP_TOKEN=unused $(COMPOSE) down --volumes

PARALLEL = --numprocesses=2 --dist=loadfile --no-loadscope-reorder

test-unit: install
	$(BIN)/pytest tests/unit $(ARGS)

test: install
	$(BIN)/pytest $(PARALLEL) -m 'not full' $(ARGS)

test-full: install
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	fresh=$$(mktemp -d) && $(call protoc,$$fresh) && for stub in $$fresh/lockstep_proto/*; do \
		cmp $$stub proto/lockstep_proto/$${stub##*/} || { echo "The stubs are stale: run make stubs"; exit 1; }; \
	done && rm -r $$fresh

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: install
	$(call protoc,proto)
