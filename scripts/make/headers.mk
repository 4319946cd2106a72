# Keeps a library that was built with one server's headers out of a server that cannot load it.

.PHONY: check-server always

# `make` and `sudo make install` may find different minor versions, and both use the same folder. The
# headers' own times say nothing, so the objects depend on a copy that changes only when its content does.
$(SERVER_OBJECTS): $(SERVER_BUILD)/built_with.h

$(SERVER_BUILD)/built_with.h: always
	@mkdir -p $(@D) && { cmp -s $(SERVER_HEADERS)/pg_config.h $@ || cat $(SERVER_HEADERS)/pg_config.h >$@; }

installdirs install install-library: check-server

check-server:
	@bash scripts/check-server '$(PG_CONFIG)' '$(DESTDIR)'
