#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "common/error.hpp"
#include "sender/config/secret.hpp"

namespace outbox {

enum class OptionType {
    text,       // not empty; one of `choices`, if there are any
    path,       // absolute
    url,        // text, shown without its credentials and the values of its query; never quoted in errors
    integer,    // from `least` to `most`; a number, or a string of digits
    boolean,    // also "true" and "false"
    secret,     // see Secret
    secret_map, // an object whose values are secrets, such as custom headers
};

// A row of a sink's option table: {.name = "url", .type = OptionType::url, .required = true}.
struct Option {
    std::string_view name;
    OptionType type = OptionType::text;
    bool required = false;
    std::int64_t least = 0;
    std::int64_t most = std::numeric_limits<std::int32_t>::max();
    std::vector<std::string_view> choices = {};
};

using OptionTable = std::vector<Option>;

// A sink's options, checked against its table. A JSON null counts as absent.
class Options {
public:
    // Throws Error for an unknown, missing or ill-typed option.
    Options(std::string_view json, const OptionTable& table);

    bool has(std::string_view name) const;
    // Also for paths and URLs.
    std::string text(std::string_view name, std::string_view fallback = {}) const;
    std::int64_t integer(std::string_view name, std::int64_t fallback) const;
    bool boolean(std::string_view name, bool fallback) const;
    std::optional<Secret> secret(std::string_view name) const;
    std::vector<std::pair<std::string, Secret>> secret_map(std::string_view name) const;

    // As a JSON object, with every literal secret masked.
    const std::string& public_json() const { return public_json_; }

private:
    std::shared_ptr<const nlohmann::json> values_;
    std::string public_json_;
};

// Without its null members. Throws Error, quoting nothing, unless `json` is an object.
nlohmann::json parse_options(std::string_view json);

// `option "<name>" <problem>`
Error invalid_option(std::string_view name, const std::string& problem, std::string hint = {});

// With its user, password, query values and fragment masked.
std::string public_url(std::string_view url);

} // namespace outbox
