# The Debian package and the PGXN archive, and the check that each installs a working extension.

.PHONY: build-deb check-packages

DEB_TREE := $(SERVER_BUILD)/deb

# The client is linked once more, without the path to a private copy of libpq.
build-deb: all
	@rm -rf $(DEB_TREE)
	@umask 022 && $(MAKE) --silent --no-print-directory install DESTDIR='$(abspath $(DEB_TREE))/installed' \
	    CLIENT=$(DEB_TREE)/pg_outbox LIBPQ_RPATH=
	@scripts/package-deb $(DEB_TREE) $(PG_MAJOR) $(EXTVERSION)

check-packages: build-deb dist $(VENV)/.tests
	@scripts/check-packages $(PG_MAJOR) $(EXTVERSION) $(VENV)/bin/pytest
