#pragma once

#include <string>

namespace google::protobuf {
class Descriptor;
}

namespace outbox {

// Moves "@type" to the front of each google.protobuf.Any in the JSON of a message. False if one names no
// known type. Throws BadEvent unless the text is JSON.
//
// libprotobuf converts as it reads, but keeps what an Any has before its "@type" in memory, at over 100 bytes
// a value. A user cannot avoid that order, since jsonb puts shorter names first.
bool put_any_types_first(std::string& json, const google::protobuf::Descriptor& type);

} // namespace outbox
