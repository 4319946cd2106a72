#include "bgworker/relay/stream_config.hpp"

#include "bgworker/relay/stream_store.hpp"
#include "bgworker/worker.hpp"
#include "decoder/stored_options.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/values/encoding.hpp"

namespace outbox {
namespace {

TablePolicy read_policy(const pg::Row& row) {
    const std::string& on_error = row["on_error"].text();
    TablePolicy policy;
    policy.filter = row["filter"].optional();
    if (on_error != "retry")
        policy.on_error = on_error == "skip" ? OnError::skip : OnError::dead_letter;
    if (!row["dead_letter_topic"].is_null())
        policy.dead_letter_topic = pg::utf8_copy(row["dead_letter_topic"].text());
    return policy;
}

} // namespace

std::optional<StreamConfig> StreamStore::load_config() const {
    if (!OidIsValid(pg::find_registry()))
        return std::nullopt;
    const auto rows = pg::query("SELECT r.*, outbox._body_options(r.format, s.options) AS body_options "
                                "FROM outbox._relay_settings r JOIN outbox._streams s ON s.name = r.stream "
                                "WHERE r.slot_name = $1",
                                {slot_});
    if (rows.empty())
        return std::nullopt;
    const pg::Row& row = rows.front();

    StreamConfig config;
    config.name = row["stream"].text();
    config.slot_name = slot_;
    config.revision = row["revision"].number();
    config.sink_kind = row["sink_kind"].text();
    config.sink_options = pg::utf8_copy(row["sink_options"].text());
    config.batch_size = static_cast<std::uint32_t>(row["batch_size"].number());
    config.event_types = row["event_types"].text();
    config.format = row["format"].text();
    config.body_options = pg::utf8_copy(row["body_options"].text());
    config.topic = pg::utf8_copy(row["topic"].text());
    config.policy = read_policy(row);
    config.skip_id = row["skip_id"].optional();
    config.skip_reason = row["skip_reason"].text();
    config.format_options = read_format_options(row["format_options"].text());
    for (const pg::Row& table :
         pg::query("SELECT * FROM outbox._table_policies WHERE stream = $1", {config.name}))
        config.table_policies[static_cast<Oid>(table["outbox"].number())] = read_policy(table);
    return config;
}

std::optional<std::uint64_t> StreamStore::load_revision() const {
    if (OidIsValid(pg::find_registry()))
        for (const pg::Row& row :
             pg::query("SELECT revision FROM outbox._relay_settings WHERE slot_name = $1", {slot_}))
            return row.first().number();
    return std::nullopt;
}

StreamConfig StreamConfig::load(const std::string& slot_name) {
    if (std::optional<StreamConfig> config = StreamStore(slot_name).load_config())
        return std::move(*config);
    throw worker::Stop();
}

void StreamConfig::stop_if_outdated() const {
    if (StreamStore(slot_name).load_revision() != revision)
        throw worker::Stop();
}

} // namespace outbox
