# Switchovers and a failover under real Patroni, set up as docs/operations.md says.

COMMANDS += test-patroni
.PHONY: test-patroni

# Patroni copies the slots on the first, and the server does on the second.
PATRONI_VERSIONS ?= 15 18

test-patroni: $(VENV)/bin/pip
	@scripts/setup build
	@scripts/find-patroni $(VENV)/bin/pip build/patroni
	+@for major in $(PATRONI_VERSIONS); do \
	    echo "== PostgreSQL $$major"; \
	    $(call with_server,$$major) $(AGAIN) PG_CONFIG=$$PG_CONFIG pytest \
	        PYTEST_ARGS='test/servers/test_patroni.py -m "" '"$$PYTEST_ARGS" || exit; \
	done
