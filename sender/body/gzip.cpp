#include "sender/body/gzip.hpp"

#include <memory>

#define ZLIB_CONST
#include <zlib.h>

#include "common/error.hpp"

namespace outbox {

std::string gzip(std::string_view bytes) {
    constexpr int with_gzip_header = 16;
    constexpr int default_memory_level = 8;
    z_stream stream{};
    if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, MAX_WBITS + with_gzip_header, default_memory_level,
                     Z_DEFAULT_STRATEGY) != Z_OK)
        throw Error(sqlstate::system_error, "could not set up gzip");
    const std::unique_ptr<z_stream, decltype(&deflateEnd)> started(&stream, deflateEnd);

    std::string packed(deflateBound(&stream, bytes.size()), '\0');
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = static_cast<uInt>(bytes.size());
    stream.next_out = reinterpret_cast<Bytef*>(packed.data());
    stream.avail_out = static_cast<uInt>(packed.size());
    if (deflate(&stream, Z_FINISH) != Z_STREAM_END)
        throw Error(sqlstate::system_error, "could not compress a request");
    packed.resize(stream.total_out);
    return packed;
}

} // namespace outbox
