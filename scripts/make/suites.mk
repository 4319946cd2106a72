# The test suites and the demo. They run on a private copy of the server, and expect
# their tools to be installed.

STAGE := $(SERVER_BUILD)/stage
UNIT_TESTS := $(BUILD)/unit_tests
UNIT_SOURCES ?= $(wildcard test/unit/*_test.cpp)
TESTABLE_SOURCES := $(COMMON_SOURCES) $(ENGINE_SOURCES) $(filter-out %/main.cpp,$(SENDER_SOURCES))

export PG_OUTBOX_BINDIR := $(abspath $(SERVER_BUILD)/bin)

# A server that scripts/find-server unpacked brings its own libpq.
ifneq ($(wildcard $(pkglibdir)/libpq),)
export LD_LIBRARY_PATH = $(realpath $(STAGE)$(pkglibdir)/libpq)
endif

ifneq ($(SANITIZE),)
# The server is not instrumented, so the runtime has to be loaded ahead of it, and with it the C++
# library whose exceptions it intercepts. The server never frees much of its memory.
RUNTIMES := $(foreach name,libasan.so libstdc++.so,$(shell $(TOOL_CXX) -print-file-name=$(name)))
export PG_OUTBOX_PRELOAD = $(RUNTIMES) $(realpath $(STAGE)/asan_first.so)
export ASAN_OPTIONS := detect_leaks=0:abort_on_error=1:detect_stack_use_after_return=0:$(ASAN_OPTIONS)
export UBSAN_OPTIONS := print_stacktrace=1:abort_on_error=1
endif

.PHONY: stage unit-program unit regress pytest reference run-demo

stage: all
	@scripts/stage '$(PG_CONFIG)' $(SERVER_BUILD)
	@umask 022 && $(MAKE) --silent --no-print-directory install DESTDIR='$(abspath $(STAGE))'
ifneq ($(SANITIZE),)
# An empty instrumented library that starts the runtime. Otherwise the first malloc does, inside a
# newlocale call by one of the server's libraries, and leaves glibc's locale lock broken.
	@umask 022 && $(TOOL_CXX) -fsanitize=address -shared -fPIC -Wl,-z,initfirst -x c++ /dev/null -o $(STAGE)/asan_first.so
endif

# Optimising GoogleTest's macros takes longer than running the tests.
$(BUILD)/obj/test/%.o: OBJECT_FLAGS = -O0

$(UNIT_TESTS): $(call objects,$(UNIT_SOURCES) $(TESTABLE_SOURCES))
	$(call announce,link) $(LINK) -o $@ $^ -lgmock -lgtest_main -lgtest $(SENDER_LIBS)

unit-program: $(UNIT_TESTS)

unit: $(UNIT_TESTS)
	ASAN_OPTIONS= $< --gtest_brief=1 $(UNIT_ARGS)

regress: stage
	@scripts/regress $(PG_OUTBOX_BINDIR) $(STAGE)$(pkglibdir)/pgxs/src/test/regress/pg_regress \
	    $(SERVER_BUILD)/regress $(REGRESS_OPTS) $(REGRESS)

pytest: stage $(VENV)/.tests
	$(VENV)/bin/pytest $(PYTEST_ARGS)

reference: stage $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python scripts/sql_reference.py

run-demo: stage $(VENV)/.clients
	@PYTHONPATH=test $(VENV)/bin/python scripts/demo.py $(SINK)
