# Each target installs what it needs, through scripts/setup.

export OLD_SDKS := 1.6.1 1.4.3 1.3.2
PREFIX ?= $(HOME)/.local
DIST ?= dist
PROFILE ?= release
ARCH ?= x86_64
# Tests mostly wait, so this suits two cores too.
WORKERS ?= 4

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := .build/venv/bin
export SANDLOT_BIN := $(TARGET)/debug/sandlot
# One folder for the embedded agent, which each set of features would otherwise build anew.
export SANDLOT_AGENT_TARGET_DIR ?= $(TARGET)/embedded
# Without cached bytecode, each worker of each run would rewrite every test's asserts.
unexport PYTHONDONTWRITEBYTECODE
# It is another version of Rust, so it shares no build with the usual one.
ARM64_CARGO := CARGO_TARGET_DIR=$(TARGET)/arm64 SANDLOT_AGENT_TARGET_DIR=$(TARGET)/arm64/embedded \
	scripts/cross aarch64 cargo
PYTEST_FLAGS := -q -n $(WORKERS) --dist loadfile --durations 5
UNDER_GVISOR := SANDLOT_BIN=$(TARGET)/release/sandlot $(VENV)/pytest $(PYTEST_FLAGS) --gvisor -m "not slow"
BEHAVIOURS := tests/sdk/behaviours tests/sdk/test_filesystem.py tests/sdk/volumes/test_mounts.py

.PHONY: help release install wheel dist demo test test-full test-arm64 bench soak lint format
.PHONY: soak-gvisor setup build style docs check-arm64 check-fuzz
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

dist: ## Put a wheel and a plain binary for ARCH, x86_64 or aarch64, in DIST; they need glibc 2.17
	@scripts/setup build wheel
	scripts/notices >NOTICE-THIRD-PARTY
	scripts/cross $(ARCH) .build/maturin/bin/maturin build --locked --ignore-rust-version \
		--release --target $(ARCH)-unknown-linux-gnu --compatibility manylinux_2_17 --out "$(DIST)"
	tar --create --gzip --file "$(DIST)/sandlot-$(ARCH)-linux.tar.gz" --owner 0 --group 0 \
		LICENSE NOTICE NOTICE-THIRD-PARTY -C $(TARGET)/$(ARCH)-unknown-linux-gnu/release sandlot

demo: ## Show the main job, and four ways for a sandbox to fail
	@echo "The first run takes about 10 minutes on two cores, mostly to compile. Later ones take seconds."
	@scripts/setup build
	@# Set-up mostly waits for downloads, so the build runs beside it.
	@scripts/setup demo & cargo build --locked && wait $$!
	@$(VENV)/python examples/demo.py $(SANDLOT_BIN) run --home .build/home --fresh

build: ## Build the debug binary and the unit tests
	cargo build --locked --workspace --all-targets

test: ## Unit tests, and the quick end-to-end tests on the newest SDK
	@scripts/setup build test
	@$(MAKE) --no-print-directory build
	cargo test --locked --workspace --quiet
	$(VENV)/pytest $(PYTEST_FLAGS) -m "not slow" $(TEST_FLAGS)

test-full: ## The slow tests, and tests/sdk on the V1 backend, under --strict and on each older SDK
	@scripts/setup build test-full
	@$(MAKE) --no-print-directory build
	$(VENV)/pytest $(PYTEST_FLAGS) -m slow --ignore tests/install
	MODAL_SANDBOX_V2=0 $(VENV)/pytest $(PYTEST_FLAGS) tests/sdk
	SANDLOT_STRICT=1 $(VENV)/pytest $(PYTEST_FLAGS) tests/sdk
	for version in $(OLD_SDKS); do \
		.build/modal-$$version/bin/pytest $(PYTEST_FLAGS) tests/sdk || exit; \
	done
	$(VENV)/pytest -q tests/install

test-arm64: ## Cross-build, and run `doctor` and the main job in an emulated arm64 guest
	@scripts/setup test arm64-guest
	$(ARM64_CARGO) build --locked --ignore-rust-version
	SANDLOT_BIN=$(TARGET)/arm64/aarch64-unknown-linux-gnu/debug/sandlot \
		$(VENV)/pytest -q tests/arm64

check-arm64: ## Check that the code compiles for arm64
	$(ARM64_CARGO) check --locked --ignore-rust-version

check-fuzz: ## Check that the fuzz targets compile
	@scripts/setup fuzz
	@# Starting from our lock file gives them the versions that the binary has.
	cp Cargo.lock fuzz/Cargo.lock
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir $(TARGET) -- --deny warnings

bench: release ## Measure sandlot beside bubblewrap, crun, podman and slirp4netns; needs root
	@scripts/setup bench
	SANDLOT_BIN=$(TARGET)/release/sandlot PYTHONPATH=tests $(VENV)/python bench/main.py $(ROWS)

soak: release ## 1,000 kills, 50 power cuts, 100,000 steps against the model of volumes, 10,000 sandboxes
	@scripts/setup test comparison runtimes
	SANDLOT_BIN=$(TARGET)/release/sandlot SOAK_KILLS=1000 SOAK_CUTS=50 SOAK_STEPS=100000 \
		SOAK_SNAPSHOTS=600 SOAK_CYCLES=10000 SOAK_COMPARISON=all $(VENV)/pytest -q -n 2 --durations 8 tests/soak
	@$(MAKE) --no-print-directory soak-gvisor

soak-gvisor: release ## The behaviour, limit and network tests under gVisor, as root and as a user
	@scripts/setup test runtimes
	$(UNDER_GVISOR) $(BEHAVIOURS) tests/test_limits.py tests/network
	$(UNDER_GVISOR) $(BEHAVIOURS) --identity subordinate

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
