# Each target first installs the Debian or Ubuntu packages that it lacks, and says which.

TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
SCRIPTS = $(shell grep -rIlE '^.!/.*\b(ba)?sh$$' .ci ci)

.PHONY: run release test test-workspace test-loom test-asan lint
.NOTPARALLEL:

# Forwards on the model of a ConnectX for a few seconds.
run: release
	$(RELEASE)/ringport-sim --wire source -- \
		$(RELEASE)/ringport fwd rdma:mlx5_0 rdma:mlx5_1 --duration 5s

release:
	@ci/setup run
	cargo build --locked --release --workspace

test: test-workspace test-loom test-asan

# The tests of one crate run the programs and libraries of the others, so all are built first.
test-workspace:
	@ci/setup test
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace --no-fail-fast

test-loom:
	RUSTFLAGS="--cfg loom" cargo test --locked --release --target-dir $(TARGET)/loom \
		-p ringport-pool --lib loom

test-asan:
	ci/sanitize

lint:
	@ci/setup lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
	shellcheck $(SCRIPTS)
