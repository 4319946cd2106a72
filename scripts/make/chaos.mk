# The long checks, which docs/internals/chaos.md describes.

COMMANDS += chaos soak
.PHONY: chaos run-chaos soak run-soak

SEED ?= 1
FAULTS ?= 100

chaos:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-chaos

# With RELEASE, today's run meets the product of that version.
run-chaos: $(if $(RELEASE),,stage) $(VENV)/.clients
	@$(if $(RELEASE),PG_OUTBOX_BINDIR=$$(scripts/build-release '$(RELEASE)') &&) \
	    PYTHONPATH=test $(VENV)/bin/python -m chaos --seed '$(SEED)' --faults '$(FAULTS)' \
	    --only '$(ONLY)' --without '$(WITHOUT)' --evidence 'build/chaos$(RELEASE:%=-%)'

soak:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-soak

run-soak: stage receiver-program $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python -m bench.soak --receiver $(RECEIVER) $(SOAK_ARGS)
