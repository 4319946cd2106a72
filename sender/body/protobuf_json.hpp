#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace google::protobuf {
class Descriptor;
}

// Prepares the JSON of a message for libprotobuf. What takes both `json` and `type` throws BadEvent unless
// the text is JSON.
namespace outbox {

// Whether the JSON of such a message may have a member of this name.
bool takes_member(const google::protobuf::Descriptor& type, std::string_view name);

// Moves "@type" to the front of each google.protobuf.Any. False if one names no known type.
//
// libprotobuf converts as it reads, but keeps what an Any has before its "@type" in memory, at over 100 bytes
// a value. A user cannot avoid that order, since jsonb puts shorter names first.
bool put_any_types_first(std::string& json, const google::protobuf::Descriptor& type);

// False if every number in the text is too short to change on its way through a double.
bool may_have_long_numbers(std::string_view json);

// The same JSON with the value of each integer field in plain digits. Nothing if one is not a whole number of
// 64 bits.
//
// libprotobuf reads any other number as a double, and so would take 9007199254740993.0 for its neighbour, and
// 1.00000000000000000001 for 1.
std::optional<std::string> with_plain_integers(std::string_view json,
                                               const google::protobuf::Descriptor& type);

} // namespace outbox
