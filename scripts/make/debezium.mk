# The whole comparison with the real Debezium, of which `make test` runs a part.

COMMANDS += test-debezium
.PHONY: test-debezium

test-debezium:
	@scripts/setup build kafka
	+@$(with_server) $(AGAIN) pytest PYTEST_ARGS='test/debezium_comparison -m "" '"$$PYTEST_ARGS"
