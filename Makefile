# make, make install and make installcheck work as in any PGXS extension, with PG_CONFIG= and DESTDIR=.
# CONTRIBUTING.md lists the other targets.
#
#   WERROR=1     turn warnings into errors
#   SANITIZE=1   build with AddressSanitizer and UndefinedBehaviorSanitizer, in build/sanitize

PG_CONFIG ?= pg_config

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:

include scripts/make/python.mk
include scripts/make/product.mk
include scripts/make/suites.mk
