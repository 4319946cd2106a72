# The benchmarks, and the programs that only they need.

.PHONY: receiver-program run-bench

RECEIVER := $(BUILD)/bench_receiver
PRODUCER := $(BUILD)/bench_producer
EMPTY_PLUGIN := $(SERVER_BUILD)/bench_empty.so

$(RECEIVER): $(call objects,bench/receiver.cpp)
	$(call announce,link) $(LINK) -o $@ $^ -lcrypto -pthread

$(PRODUCER): $(call objects,bench/producer.cpp $(COMMON_SOURCES) $(filter-out %/main.cpp,$(SENDER_SOURCES)))
	$(call announce,link) $(LINK) -o $@ $^ $(SENDER_LIBS)

$(EMPTY_PLUGIN): $(SERVER_BUILD)/obj/bench/empty_plugin.o
	$(call announce,link) $(LINK) -shared -o $@ $^

receiver-program: $(RECEIVER)

run-bench: stage $(RECEIVER) $(PRODUCER) $(EMPTY_PLUGIN) $(VENV)/.clients $(VENV)/.charts
	@install -m 755 $(EMPTY_PLUGIN) '$(STAGE)$(pkglibdir)'
	@scripts/add-wal2json $(PG_MAJOR) '$(STAGE)$(pkglibdir)' || echo 'Measuring without wal2json'
	@PYTHONPATH=test $(VENV)/bin/python -m bench --receiver $(RECEIVER) $(BENCH_ARGS)
