# The long checks, which docs/chaos.md describes.

COMMANDS += chaos soak
.PHONY: chaos run-chaos soak run-soak

SEED ?= 1
FAULTS ?= 100

chaos:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-chaos

run-chaos: stage $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python -m chaos --seed '$(SEED)' --faults '$(FAULTS)' --evidence build/chaos

soak:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-soak

run-soak: stage receiver-program $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python -m bench.soak --receiver $(RECEIVER) $(SOAK_ARGS)
