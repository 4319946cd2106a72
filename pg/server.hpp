#pragma once

// Every file that talks to the server starts here, and adds its own headers inside extern "C".
// The standard headers that the server's macros (printf, gettext) would break come first.
#include <cstdio>
#include <functional>
#include <locale>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

extern "C" {
#include "postgres.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif
}

#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 190000
#error "pg_outbox supports PostgreSQL 15 to 18"
#endif
