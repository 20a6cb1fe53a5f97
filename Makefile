# Each target first installs the Debian or Ubuntu packages that it lacks, and says which.

TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
# Every target shares one optimised build of the model.
export RINGPORT_SIM := $(abspath $(RELEASE))/ringport-sim
# Where micromamba is present, one test runs on the newest rdma-core.
export RINGPORT_RDMA_CORE := $(if $(shell command -v micromamba),$(abspath $(TARGET))/rdma-core)
SCRIPTS = $(shell grep -rIlE '^.!/.*\b(ba)?sh$$' .ci ci fuzz/run plugins) ci/packaging/deb.sh
TEST_LOOM = RUSTFLAGS="--cfg loom" cargo test --locked --target-dir $(TARGET)/loom \
	-p ringport-pool --lib loom
BUILD_GATE = cargo build --locked --release -p ringport-bench -p ringport-cli \
	--bin ringport-bench --bin ringport

.PHONY: run release model bench soak test test-workspace test-loom test-asan test-cost lint
.PHONY: library dpdk-plugin vpp-plugin install-dpdk-plugin deb-dpdk
.PHONY: build-later-tests fuzz dist install deb check-package check-arm check-msrv record-api docs
.NOTPARALLEL:

# A generator, the forwarder on the model of a ConnectX, and a sink, for a few seconds.
run: release
	ci/demo $(RELEASE)

release:
	@ci/setup run
	cargo build --locked --release -p ringport-cli -p ringport-sim -p ringport-sim-model

model:
	@ci/setup run
	cargo build --locked --release -p ringport-sim -p ringport-sim-model

library:
	@ci/setup run
	cargo build --locked --release -p ringport-capi

dpdk-plugin: library
	@ci/setup dpdk-plugin
	plugins/dpdk/build $(RELEASE) $(TARGET)/plugins

# Takes DESTDIR. Under sudo there is often no cargo: run `make dpdk-plugin` first.
install-dpdk-plugin: $(if $(shell command -v cargo),dpdk-plugin)
	plugins/dpdk/install $(TARGET)/plugins

deb-dpdk: dpdk-plugin
	@ci/setup deb
	plugins/dpdk/deb $(TARGET)/plugins $(TARGET)/debian

# Needs VPP_PREFIX, the folder under which VPP is installed.
vpp-plugin: library
	plugins/vpp/build $(RELEASE) $(TARGET)/plugins

# ARGS picks sections and rows: make bench ARGS='cost --only "plain, burst 32" --profile'
bench: release
	@ci/setup bench
	cargo build --locked --release -p ringport-bench -p ringport-cli -p ringport-capi \
		-p ringport --lib --bins --example vxlan
	plugins/dpdk/build $(RELEASE) $(TARGET)/plugins
	$(if $(VPP_PREFIX),plugins/vpp/build $(RELEASE) $(TARGET)/plugins)
	$(RELEASE)/ringport-bench $(ARGS)

# The test of random faults at full size. SEED=N takes another course through them.
soak: release
	CI=true RINGPORT_SOAK_PACKETS=100000000 RINGPORT_SOAK_SEED=$(or $(SEED),1) \
		cargo test --locked --release -p ringport-cli --test fwd soak -- --nocapture

# Each parser under a fuzzer: make fuzz FUZZ_SECONDS=600 FUZZ_TARGETS='rule capture'
fuzz: model
	@ci/setup fuzz
	fuzz/run $(or $(FUZZ_SECONDS),30) $(FUZZ_TARGETS)

# All that is installed.
dist:
	@ci/setup run
	cargo build --locked --release \
		-p ringport-cli -p ringport-sim -p ringport-sim-model -p ringport-capi

# Takes DESTDIR and PREFIX. Under sudo there is often no cargo: run `make dist` first.
install: $(if $(shell command -v cargo),dist)
	ci/install $(RELEASE)

deb: dist
	@ci/setup deb
	ci/deb $(RELEASE) $(TARGET)/debian

check-package: dist dpdk-plugin
	@ci/setup check-package
	ci/check-deb "$$(ci/deb $(RELEASE) $(TARGET)/debian)" \
		"$$(plugins/dpdk/deb $(TARGET)/plugins $(TARGET)/debian)"
	ci/check-crates

# Needs the aarch64 target: see the script.
check-arm:
	@ci/setup check-arm
	ci/check-arm

# Needs micromamba.
check-msrv:
	@ci/setup run
	ci/check-msrv

test: test-workspace test-loom test-asan test-cost

test-workspace: model
	@ci/setup test
	$(if $(RINGPORT_RDMA_CORE),ci/setup-rdma-core $(RINGPORT_RDMA_CORE))
	cargo test --locked --workspace --no-fail-fast

# Adds what is newly public to the header and the listings. It refuses to remove or change a line.
record-api:
	RECORD_API=1 cargo test --locked -p ringport-capi --test embedding header::
	RECORD_API=1 cargo test --locked -p ringport-checks --test compatibility as_listed

# Rewrites the pages of flags and port keys from the code.
docs: model
	RECORD_DOCS=1 cargo test --locked -p ringport-checks --test docs generated::

test-loom:
	$(TEST_LOOM)

test-asan: model
	ci/sanitize

# Fails when the release build's instructions a packet have risen by 5%.
test-cost: model
	@ci/setup test
	$(BUILD_GATE)
	$(RELEASE)/ringport-bench gate

# What the last three build, so that CI can have it done while the first tests wait.
build-later-tests:
	$(TEST_LOOM) --no-run
	ci/sanitize --no-run
	$(BUILD_GATE)

lint:
	@ci/setup lint
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cp Cargo.lock fuzz/
	RUSTFLAGS="--cfg fuzzing" cargo clippy --manifest-path fuzz/Cargo.toml \
		--target-dir $(TARGET)/fuzz-lint --no-default-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
	shellcheck $(SCRIPTS)
