# The targets that work on a new machine: each installs what is missing, then finds or fetches a server.

COMMANDS := demo test test-quick sanitize test-versions test-cassert compile-versions bench fuzz lint format setup \
            deb dist test-packages
.PHONY: $(COMMANDS)

SINK ?= kafka
VERSIONS ?= 15 16 17 18
SUITES ?= unit regress pytest
WORKERS ?= 2

# A parallel make above this one has already chosen the number of jobs.
AGAIN = $(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

# with_server,[MAJOR] starts a recipe line, and exports the PG_CONFIG to use.
with_server = PG_CONFIG=$$(scripts/find-server $(1)) && export PG_CONFIG &&

# run_suites,[VARIABLES] builds in parallel, then runs one suite after the other.
run_suites = $(AGAIN) WERROR=$(or $(WERROR),1) $(1) stage $(if $(filter unit,$(SUITES)),unit-program) && \
             $(MAKE) --no-print-directory -j1 --keep-going WERROR=$(or $(WERROR),1) $(1) $(SUITES) \
                 PYTEST_ARGS='--numprocesses=$(WORKERS) --dist=loadfile '"$$PYTEST_ARGS"

export PYTEST_ARGS

setup:
	@scripts/setup build test kafka browser deb clang lint
	@$(with_server) $(AGAIN) $(VENV)/.tests

demo:
	@scripts/setup build $(if $(filter kafka,$(SINK)),kafka)
	+@$(with_server) $(AGAIN) run-demo

test:
	@scripts/setup build test kafka browser
	+@$(with_server) $(call run_suites)

# Each topic's smoke tests, the checks of the docs and the SQL's layers, and one comparison with Debezium.
QUICK_TESTS := smoke or (project and not test_chaos.py) or test_debezium_cut_over.py

test-quick:
	+@$(MAKE) --no-print-directory test PYTEST_ARGS="-k '$(QUICK_TESTS) $(foreach topic,$(TOPIC),or $(topic))' $$PYTEST_ARGS"

sanitize:
	@scripts/setup build test kafka
	+@$(with_server) $(call run_suites,SANITIZE=1)

# on_each_version,COMMAND. Status 3 from find-server means that nothing here can fetch that version.
on_each_version = for major in $(VERSIONS); do \
	    echo "== PostgreSQL $$major"; \
	    PG_CONFIG=$$(scripts/find-server $$major); status=$$?; export PG_CONFIG; \
	    if [ $$status = 3 ] && [ "$$CI" != true ]; then echo "SKIPPED PostgreSQL $$major"; continue; fi; \
	    [ $$status = 0 ] && $(1) || failed="$$failed $$major"; \
	done; \
	[ -z "$$failed" ] || { echo "FAILED on PostgreSQL$$failed"; exit 1; }

test-versions:
	@scripts/setup build test kafka
	+@$(call on_each_version,$(call run_suites,PG_CONFIG=$$PG_CONFIG))

compile-versions:
	@scripts/setup build
	+@$(call on_each_version,$(AGAIN) WERROR=1 PG_CONFIG=$$PG_CONFIG check-syntax)

test-cassert:
	@scripts/setup build test kafka browser
	+@PG_CONFIG=$$(scripts/cassert-server $(MAJOR)) && export PG_CONFIG && $(call run_suites,PG_CONFIG=$$PG_CONFIG)

bench:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-bench

deb:
	@scripts/setup build deb
	+@$(call with_server,$(MAJOR)) $(AGAIN) build-deb

dist:
	@mkdir -p build
	git archive --prefix=pg_outbox-$(EXTVERSION)/ --output=build/pg_outbox-$(EXTVERSION).zip HEAD

test-packages:
	@scripts/setup build deb test kafka
	+@$(with_server) $(AGAIN) check-packages

fuzz:
	@scripts/setup build clang
	+@$(with_server) $(AGAIN) run-fuzzers

lint:
	@scripts/setup build test lint
	+@$(call with_server,$(MAJOR)) $(AGAIN) --keep-going lint-format lint-python lint-shell lint-tidy

format:
	@scripts/setup lint
	+@$(with_server) $(AGAIN) reformat
