# The Python environment of the tests, the linters, the demo and the benchmarks.

VENV ?= build/venv
PIP := $(VENV)/bin/pip install --quiet --disable-pip-version-check

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

# The stamp is a copy, so that checkouts with the same requirements can share one environment.
$(VENV)/.tests: test/requirements.txt | $(VENV)/bin/pip
	@cmp -s $< $@ || { echo 'install Python packages in $(VENV)'; $(PIP) --requirement $<; }
	@cp $< $@

$(VENV)/.clients: test/requirements.txt | $(VENV)/bin/pip
	$(PIP) --constraint $< psycopg psycopg-binary confluent-kafka jsonschema
	@touch $@

$(VENV)/.charts: bench/requirements.txt | $(VENV)/bin/pip
	$(PIP) --requirement $<
	@touch $@
