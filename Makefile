# Each target installs what it needs, through scripts/setup.

export OLD_SDKS := 1.6.1 1.4.3 1.3.2
PREFIX ?= $(HOME)/.local
DIST ?= dist
PROFILE ?= release
# Tests mostly wait, so this suits two cores too.
WORKERS ?= 4

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := .build/venv/bin
export SANDLOT_BIN := $(TARGET)/debug/sandlot
# One folder for the embedded agent, which each set of features would otherwise build anew.
export SANDLOT_AGENT_TARGET_DIR ?= $(TARGET)/embedded
# Without cached bytecode, each worker of each run would rewrite every test's asserts.
unexport PYTHONDONTWRITEBYTECODE
PYTEST_FLAGS := -q -n $(WORKERS) --dist loadfile --durations 5

.PHONY: help release install wheel demo test test-full bench soak lint format
.PHONY: setup build style docs
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' Makefile

setup: ## Install all that the tests need, ahead of time
	@scripts/setup build test-full

release: ## Build target/release/sandlot
	@scripts/setup build
	cargo build --locked --release

install: release ## Put the binary in PREFIX/bin, by default ~/.local/bin
	install -D $(TARGET)/release/sandlot $(DESTDIR)$(PREFIX)/bin/sandlot

wheel: ## Put a wheel with the binary and the pytest plugin in DIST, by default dist
	@scripts/setup build wheel
	scripts/notices >NOTICE-THIRD-PARTY
	.build/maturin/bin/maturin build --locked --profile $(PROFILE) --out "$(DIST)"

demo: ## Show the main job, and four ways for a sandbox to fail
	@scripts/setup build demo
	@cargo build --locked
	@$(VENV)/python examples/demo.py $(SANDLOT_BIN) run --home .build/home --fresh

build: ## Build the debug binary and the unit tests
	cargo build --locked --workspace --all-targets

test: ## Unit tests, and the quick end-to-end tests on the newest SDK
	@scripts/setup build test
	@$(MAKE) --no-print-directory build
	cargo test --locked --workspace --quiet
	$(VENV)/pytest $(PYTEST_FLAGS) -m "not slow"

test-full: ## The slow tests, and tests/sdk on the V1 backend and on each older SDK
	@scripts/setup build test-full
	@$(MAKE) --no-print-directory build
	$(VENV)/pytest $(PYTEST_FLAGS) -m slow --ignore tests/install
	MODAL_SANDBOX_V2=0 $(VENV)/pytest $(PYTEST_FLAGS) tests/sdk
	for version in $(OLD_SDKS); do \
		.build/modal-$$version/bin/pytest $(PYTEST_FLAGS) tests/sdk || exit; \
	done
	$(VENV)/pytest -q tests/install

bench: release ## Measure sandlot beside bubblewrap, crun, podman and slirp4netns; needs root
	@scripts/setup bench
	SANDLOT_BIN=$(TARGET)/release/sandlot PYTHONPATH=tests $(VENV)/python bench/main.py $(ROWS)

soak: release ## Kill the daemon 200 times, and run 10,000 sandboxes through one
	@scripts/setup test
	SANDLOT_BIN=$(TARGET)/release/sandlot SOAK_KILLS=200 SOAK_CYCLES=10000 \
		$(VENV)/pytest -q tests/soak

lint: style ## All of `style`, and clippy
	cargo clippy --locked --workspace --all-targets -- --deny warnings

style: ## rustfmt, ruff and mypy, and whether the generated docs are up to date
	@scripts/setup build python
	cargo fmt --all --check
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/python scripts/compatibility.py --check

docs: ## Generate the tables of docs/compatibility.md
	@scripts/setup python
	$(VENV)/python scripts/compatibility.py

format: ## Format all code
	@scripts/setup python
	cargo fmt --all
	$(VENV)/ruff format
