/* conda-forge's PostgreSQL 18 was configured against a glibc that still had this header. */
#include <locale.h>
