# Each target first installs what it needs, through scripts/setup.

# Where scripts/setup keeps the tools that Debian lacks.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ofi-mtl

# The folder of a libfabric 2.x for the tests, which say that they skip it when this is empty.
# The shell looks for it, after scripts/setup has run.
WITH_LIBFABRIC2 = OFI_MTL_TEST_LIBFABRIC2="$${OFI_MTL_TEST_LIBFABRIC2:-$$(ls -d "$(CACHE)/libfabric2/lib" 2>/dev/null)}"

.PHONY: build demo test lint test-slurm

build:
	cargo build --locked --release -p ofi-mtl-cli

demo:
	scripts/setup demo
	$(MAKE) --no-print-directory build
	scripts/demo

test:
	scripts/setup test
	$(WITH_LIBFABRIC2) cargo test --locked --workspace
	cargo test --locked -p ofi-sys --features regenerate

lint:
	scripts/setup lint
	scripts/lint

# Starts a private Slurm cluster, so it is not part of `test`.
test-slurm:
	scripts/setup slurm
	cargo test --locked -p ofi-mtl -p ofi-mtl-cli --tests --no-run
	scripts/with-slurm cargo test --locked --offline -p ofi-mtl -p ofi-mtl-cli --tests -- --ignored slurm
