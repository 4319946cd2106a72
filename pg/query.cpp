#include "pg/query.hpp"

#include <algorithm>
#include <charconv>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "catalog/pg_type.h"
#include "executor/spi.h"
}

namespace outbox::pg {
namespace {

void execute(const char* statement, std::initializer_list<Value> parameters) {
    const std::size_t count = parameters.size();
    auto* types = static_cast<Oid*>(palloc(count * sizeof(Oid)));
    auto* values = static_cast<Datum*>(palloc0(count * sizeof(Datum)));
    auto* nulls = static_cast<char*>(palloc(count));
    for (std::size_t i = 0; i < count; ++i) {
        const Value& parameter = parameters.begin()[i];
        types[i] = TEXTOID;
        nulls[i] = parameter.is_null() ? 'n' : ' ';
        if (!parameter.is_null())
            values[i] = CStringGetTextDatum(parameter.text().c_str());
    }
    const int result =
        SPI_execute_with_args(statement, static_cast<int>(count), types, values, nulls, false, 0);
    if (result < 0)
        elog(ERROR, "could not run \"%s\": %s", statement, SPI_result_code_string(result));
}

std::vector<Row> copy_rows(const SPITupleTable& table) {
    auto names = std::make_shared<std::vector<std::string>>();
    for (int column = 0; column < table.tupdesc->natts; ++column)
        names->emplace_back(NameStr(TupleDescAttr(table.tupdesc, column)->attname));

    std::vector<Row> rows;
    for (uint64 row = 0; row < table.numvals; ++row) {
        std::vector<Value> values;
        for (int column = 1; column <= table.tupdesc->natts; ++column) {
            const char* text = call([&] { return SPI_getvalue(table.vals[row], table.tupdesc, column); });
            values.push_back(text != nullptr ? Value(text) : Value(std::nullopt));
        }
        rows.emplace_back(names, std::move(values));
    }
    return rows;
}

} // namespace

const std::string& Value::text() const {
    static const std::string empty;
    return text_ ? *text_ : empty;
}

std::uint64_t Value::number() const {
    std::uint64_t number = 0;
    if (text_ && std::from_chars(text_->data(), text_->data() + text_->size(), number).ec != std::errc())
        throw Error(sqlstate::internal_error, in_quotes(*text_) + " is not a number");
    return number;
}

const Value& Row::operator[](std::string_view column) const {
    const auto name = std::find(names_->begin(), names_->end(), column);
    if (name == names_->end())
        throw Error(sqlstate::internal_error, "query returned no column " + in_quotes(column));
    return values_[name - names_->begin()];
}

std::vector<Row> query(const char* statement, std::initializer_list<Value> parameters) {
    call([&] {
        SPI_connect();
        execute(statement, parameters);
    });
    std::vector<Row> rows = SPI_tuptable != nullptr ? copy_rows(*SPI_tuptable) : std::vector<Row>();
    call(SPI_finish);
    return rows;
}

std::string to_hex(std::string_view bytes) {
    std::string digits(bytes.size() * 2, '\0');
    hex_encode(bytes.data(), bytes.size(), digits.data());
    return digits;
}

} // namespace outbox::pg
