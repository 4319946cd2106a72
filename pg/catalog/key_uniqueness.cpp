#include "pg/catalog/key_uniqueness.hpp"

#include <algorithm>

extern "C" {
#include "access/htup_details.h"
#include "catalog/dependency.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_index.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
}

namespace outbox {
namespace {

bool is_initially_deferred(Oid index) {
    HeapTuple constraint = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(get_index_constraint(index)));
    return constraint == nullptr || reinterpret_cast<Form_pg_constraint>(GETSTRUCT(constraint))->condeferred;
}

KeyUniqueness enforced_by(Oid index_oid, bool is_on_partition, std::span<const int> key) {
    HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index_oid));
    if (row == nullptr)
        return KeyUniqueness::unenforced;
    const auto* index = reinterpret_cast<Form_pg_index>(GETSTRUCT(row));
    const auto is_in_key = [&](AttrNumber column) { return std::ranges::find(key, column - 1) != key.end(); };
    if (!index->indisunique || !index->indisvalid || !heap_attisnull(row, Anum_pg_index_indpred, nullptr) ||
        !std::all_of(index->indkey.values, index->indkey.values + index->indnkeyatts, is_in_key))
        return KeyUniqueness::unenforced;
    if (!index->indimmediate)
        return is_initially_deferred(index_oid) ? KeyUniqueness::deferred : KeyUniqueness::deferrable;
    // An index that one partition has for itself says nothing about the others.
    return is_on_partition && !get_rel_relispartition(index_oid) ? KeyUniqueness::unenforced
                                                                 : KeyUniqueness::immediate;
}

} // namespace

KeyUniqueness key_uniqueness(Relation table, Oid root, std::span<const int> key) {
    const List* indexes = RelationGetIndexList(table);
    KeyUniqueness strictest = KeyUniqueness::unenforced;
    for (int i = 0; i < list_length(indexes); ++i)
        strictest =
            std::min(strictest, enforced_by(list_nth_oid(indexes, i), RelationGetRelid(table) != root, key));
    return strictest;
}

} // namespace outbox
