# The long checks, which docs/chaos.md describes.

COMMANDS += chaos
.PHONY: chaos run-chaos

SEED ?= 1
FAULTS ?= 100

chaos:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) run-chaos

run-chaos: stage $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python -m chaos --seed '$(SEED)' --faults '$(FAULTS)' --evidence build/chaos
