#include "sender/config/options.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/spelling.hpp"
#include "common/text.hpp"

namespace outbox {
namespace {

using nlohmann::json;

std::optional<std::int64_t> as_integer(const json& value) {
    return parse_number<std::int64_t>(value.is_string() ? value.get<std::string>() : value.dump());
}

std::optional<bool> as_boolean(const json& value) {
    if (value == true || value == "true")
        return true;
    if (value == false || value == "false")
        return false;
    return std::nullopt;
}

// An array or object may be a misplaced secret.
std::string shown(const json& value) {
    return value.is_structured() ? std::string("an ") + value.type_name() : value.dump();
}

const std::string& checked_text(const Option& option, const json& value) {
    if (!value.is_string())
        throw invalid_option(option.name, "must be a string, not " + shown(value));
    const auto& text = value.get_ref<const std::string&>();
    if (text.empty())
        throw invalid_option(option.name, "is empty", "Give it a value, or leave it out.");
    if (text.find('\0') != std::string::npos)
        throw invalid_option(option.name, "contains a zero byte");
    if (!option.choices.empty() && std::ranges::find(option.choices, text) == option.choices.end())
        throw unknown_name(option.name, text, option.choices);
    return text;
}

void check_integer(const Option& option, const json& value) {
    const auto number = as_integer(value);
    if (!number || *number < option.least || *number > option.most)
        throw invalid_option(option.name, "cannot be " + shown(value),
                             "Use a whole number from " + std::to_string(option.least) + " to " +
                                 std::to_string(option.most) + ".");
}

json public_secret(std::string_view name, const json& value) {
    return Secret(name, value).is_literal() ? json(secret_mask) : value;
}

std::string member_name(std::string_view option, const std::string& member) {
    return std::string(option) + "." + member;
}

json public_secret_map(std::string_view name, const json& value) {
    if (!value.is_object())
        throw invalid_option(name, "must be an object", R"(Write it as {"name": "value"}.)");
    json masked = json::object();
    for (const auto& [member, secret] : value.items())
        masked[member] = public_secret(member_name(name, member), secret);
    return masked;
}

// Checks a value, and returns what may be shown of it.
json public_value(const Option& option, const json& value) {
    switch (option.type) {
    case OptionType::text:
        return checked_text(option, value);
    case OptionType::path:
        if (!checked_text(option, value).starts_with('/'))
            throw invalid_option(option.name, "cannot be " + shown(value), "Use an absolute path.");
        break;
    case OptionType::url:
        return public_url(checked_text(option, value));
    case OptionType::integer:
        check_integer(option, value);
        break;
    case OptionType::boolean:
        if (!as_boolean(value))
            throw invalid_option(option.name, "cannot be " + shown(value), "Use true or false.");
        break;
    case OptionType::secret:
        return public_secret(option.name, value);
    case OptionType::secret_map:
        return public_secret_map(option.name, value);
    }
    return value;
}

const Option& find_option(const OptionTable& table, std::string_view name) {
    std::vector<std::string_view> names;
    for (const Option& option : table) {
        if (option.name == name)
            return option;
        names.push_back(option.name);
    }
    throw unknown_name("option", name, names);
}

std::string public_query(std::string_view query) {
    std::string masked;
    while (true) {
        const std::string_view parameter = query.substr(0, query.find('&'));
        // Without "=" the whole parameter is masked, as npos + 1 is 0.
        masked.append(parameter.substr(0, parameter.find('=') + 1)).append(secret_mask);
        if (parameter.size() == query.size())
            return masked;
        masked += '&';
        query.remove_prefix(parameter.size() + 1);
    }
}

} // namespace

Error invalid_option(std::string_view name, const std::string& problem, std::string hint) {
    return {sqlstate::invalid_parameter_value, "option " + in_quotes(name) + " " + problem, std::move(hint)};
}

json parse_options(std::string_view text) {
    // Copying and printing JSON recurse.
    const auto limit_depth = [](int depth, json::parse_event_t, json&) {
        constexpr int deepest = 8;
        if (depth > deepest)
            throw Error(sqlstate::program_limit_exceeded, "sink options are nested too deeply");
        return true;
    };
    json options = json::parse(text, limit_depth, false);
    if (!options.is_object())
        throw Error(sqlstate::invalid_parameter_value, "sink options must be a JSON object",
                    R"(Write them as {"name": "value"}.)");
    std::erase_if(options.get_ref<json::object_t&>(),
                  [](const auto& member) { return member.second.is_null(); });
    return options;
}

std::string public_url(std::string_view url) {
    const std::size_t scheme = url.find("://");
    const std::size_t host = scheme == std::string_view::npos ? 0 : scheme + 3;
    std::string masked(url.substr(0, host));
    url.remove_prefix(host);

    const std::size_t at = url.substr(0, url.find_first_of("/?#")).rfind('@');
    if (at != std::string_view::npos) {
        masked += secret_mask;
        url.remove_prefix(at);
    }
    const std::size_t fragment = url.find('#');
    url = url.substr(0, fragment);
    const std::size_t query = url.find('?');
    masked += url.substr(0, query);
    if (query != std::string_view::npos)
        masked.append("?").append(public_query(url.substr(query + 1)));
    if (fragment != std::string_view::npos)
        masked.append("#").append(secret_mask);
    return masked;
}

Options::Options(std::string_view text, const OptionTable& table)
    : values_(std::make_shared<const json>(parse_options(text))) {
    json masked = json::object();
    for (const auto& [name, value] : values_->items())
        masked[name] = public_value(find_option(table, name), value);
    for (const Option& option : table)
        if (option.required && !has(option.name))
            throw invalid_option(option.name, "is required", "Add it to the sink's options.");
    public_json_ = masked.dump();
}

bool Options::has(std::string_view name) const {
    return values_->contains(name);
}

std::string Options::text(std::string_view name, std::string_view fallback) const {
    return has(name) ? values_->at(name).get<std::string>() : std::string(fallback);
}

std::int64_t Options::integer(std::string_view name, std::int64_t fallback) const {
    return has(name) ? as_integer(values_->at(name)).value() : fallback;
}

bool Options::boolean(std::string_view name, bool fallback) const {
    return has(name) ? as_boolean(values_->at(name)).value() : fallback;
}

std::optional<Secret> Options::secret(std::string_view name) const {
    return has(name) ? std::optional(Secret(name, values_->at(name))) : std::nullopt;
}

std::vector<std::pair<std::string, Secret>> Options::secret_map(std::string_view name) const {
    std::vector<std::pair<std::string, Secret>> secrets;
    if (has(name))
        for (const auto& [member, value] : values_->at(name).items())
            secrets.emplace_back(member, Secret(member_name(name, member), value));
    return secrets;
}

} // namespace outbox
