PREFIX ?= /usr/local
DESTDIR ?=
# Optional: a directory on nginx's Lua search paths, which gets symlinks to the installed modules.
LUA_LIB_DIR ?=
TESTS ?= t/*.t
ALL_CHECKS = rustfmt clippy luacheck stylua types biome tsc shellcheck perl
CHECKS ?= $(ALL_CHECKS)

# Every target uses the release profile, so that dependencies compile once.
CARGO_FLAGS = --release --locked

# The last release, which `make soak` runs in one cluster with this version.
RELEASED_COMMIT = 377d3a9
RELEASED_SOURCE = target/released/$(RELEASED_COMMIT)
export WAYPOST_RELEASED_BUILD ?= $(CURDIR)/$(RELEASED_SOURCE)/target/release

export WAYPOST_RUNTIME := $(CURDIR)/target/runtime
# nginx would parse this variable as a list of inherited sockets.
unexport NGINX

# The existing files that match the pathspecs in $(1) and that git does not ignore.
list_sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard -- $(1)))
SHELL_SCRIPTS = $(shell git grep --untracked -lE '^.(!.*[ /](ba)?sh$$| shellcheck shell=)' \
	-- .ci nginx '*.sh')

.PHONY: help build runtime run test test-rust test-nginx lint fmt bench soak install dist clean \
	$(addprefix lint-,$(ALL_CHECKS))

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the library and the command into target/release
	cargo build $(CARGO_FLAGS)

runtime: build ## Set up target/runtime from NGINX=..., an installed nginx, or Debian 13's packages
	@.ci/runtime '$(NGINX)'

run: runtime ## Run a cluster on loopback; ARGS=... is passed to `waypost dev`
	exec target/release/waypost dev $(ARGS)

test: test-rust test-nginx ## Run every test

test-rust: runtime ## Run the Rust tests
	cargo test $(CARGO_FLAGS) --workspace

test-nginx: runtime ## Run the Test::Nginx suites, or those in TESTS=...
	.ci/prove $(TESTS)

lint: ## Check formatting, lints and types; CHECKS=... selects among the lint-* targets
	@$(MAKE) --keep-going --no-print-directory $(addprefix lint-,$(CHECKS))

lint-rustfmt:
	cargo fmt --all --check

lint-clippy:
	cargo clippy $(CARGO_FLAGS) --workspace --all-targets -- -D warnings

lint-luacheck:
	@.ci/with luacheck luacheck --quiet -- $(call list_sources,'*.lua' ':!.ci/types')

lint-stylua:
	.ci/with stylua stylua --check .ci/types .

lint-types:
	.ci/with emmylua_check emmylua_check --config .emmyrc.json --warnings-as-errors lua

lint-biome:
	.ci/web/run biome ci --error-on-warnings

lint-tsc:
	.ci/web/run tsc

lint-shellcheck:
	.ci/with shellcheck shellcheck --external-sources --source-path=SCRIPTDIR -- $(SHELL_SCRIPTS)

# Test::Nginx runs TEST_NGINX_BINARY at load time to read its version.
lint-perl:
	echo $(call list_sources,'t/*.pm') | \
		TEST_NGINX_BINARY=true .ci/with test-nginx xargs -r -n 1 perl -c

fmt: ## Format Rust, Lua and the dashboard
	cargo fmt --all
	.ci/with stylua stylua .ci/types .
	.ci/web/run biome check --write

# Unlike --package, --workspace resolves the same dependency features as `make build`.
bench: runtime ## Run the benchmarks; ARGS=... is passed to `waypost-bench`
	cargo build $(CARGO_FLAGS) --workspace --bin waypost-bench
	.ci/with etcd,haproxy,traefik,caddy target/release/waypost-bench $(ARGS)

$(CURDIR)/$(RELEASED_SOURCE)/target/release/waypost:
	mkdir -p $(RELEASED_SOURCE)
	git archive --output=$(RELEASED_SOURCE).tar $(RELEASED_COMMIT)
	tar -xf $(RELEASED_SOURCE).tar -C $(RELEASED_SOURCE)
	$(MAKE) -C $(RELEASED_SOURCE) build

soak: runtime $(WAYPOST_RELEASED_BUILD)/waypost ## Run the simulator over many seeds, and then the slow tests
	cargo build $(CARGO_FLAGS) --workspace --bin waypost-sim
	target/release/waypost-sim --seeds 20000
	cargo test $(CARGO_FLAGS) --workspace -- --ignored

# It does not depend on `build`, because cargo is usually not on root's PATH.
install: ## Install the output of `make build`; accepts DESTDIR, PREFIX and LUA_LIB_DIR
	DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' LUA_LIB_DIR='$(LUA_LIB_DIR)' nginx/install.sh target/release

dist: build ## Create a release archive in target/dist
	@.ci/dist

clean: ## Remove build output and unpacked tools from the checkout
	rm -rf target t/servroot*
