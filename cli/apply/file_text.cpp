#include "cli/apply/file_text.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include <iconv.h>

#include "cli/apply/mistake.hpp"
#include "common/ascii.hpp"
#include "common/text.hpp"

namespace outbox::cli {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t largest_file = 16 << 20;

std::string read_bytes(const std::string& path) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(path == "-" ? stdin : std::fopen(path.c_str(), "rb"),
                                                     std::fclose);
    std::string bytes;
    char block[8192];
    while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
        bytes.append(block, std::fread(block, 1, sizeof block, file.get()));
        if (bytes.size() > largest_file)
            throw Mistake(0, "the file is larger than 16 MiB");
    }
    if (!file || std::ferror(file.get()))
        throw Mistake(0, std::string("cannot read the file: ") + std::strerror(errno));
    return bytes;
}

// By the rule of the YAML specification: a byte-order mark, or the zeros of a first character in ASCII.
const char* wide_encoding(std::string_view bytes) {
    if (bytes.size() < 4)
        return nullptr;
    if (bytes.starts_with("\0\0"sv))
        return "UTF-32BE";
    if (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.substr(1).starts_with("\0\0\0"sv))
        return "UTF-32LE";
    if (bytes.starts_with("\xfe\xff") || bytes[0] == 0)
        return "UTF-16BE";
    return bytes.starts_with("\xff\xfe") || bytes[1] == 0 ? "UTF-16LE" : nullptr;
}

std::string to_utf8(std::string bytes, const char* encoding) {
    const iconv_t converter = iconv_open("UTF-8", encoding);
    if (converter == reinterpret_cast<iconv_t>(-1))
        throw Mistake(0, std::string("this system cannot read ") + encoding, "Save the file as UTF-8.");
    std::string text(2 * bytes.size(), 0);
    char* from = bytes.data();
    char* to = text.data();
    std::size_t unread = bytes.size();
    std::size_t room = text.size();
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    text.resize(text.size() - room);
    if (unread != 0)
        throw Mistake(1 + static_cast<int>(std::ranges::count(text, '\n')),
                      std::string("this line is not valid ") + encoding, "Save the file as UTF-8.");
    return text;
}

} // namespace

std::string read_text_file(const std::string& path) {
    constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
    std::string bytes = read_bytes(path);
    if (const char* encoding = wide_encoding(bytes))
        bytes = to_utf8(std::move(bytes), encoding);

    std::string text;
    std::string_view rest = bytes;
    for (int number = 1; !rest.empty(); ++number) {
        std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
        rest.remove_prefix(line.size());
        rest.remove_prefix(rest.starts_with("\r\n") ? 2 : !rest.empty());
        // Files that were joined with cat each bring their own.
        while (line.starts_with(byte_order_mark))
            line.remove_prefix(byte_order_mark.size());
        if (!is_utf8(line))
            throw Mistake(number, "this line is not valid UTF-8", "Save the file as UTF-8.");
        if (std::ranges::any_of(line, [](char byte) { return ascii::is_control(byte) && byte != '\t'; }))
            throw Mistake(number, "this line holds a control character", "Remove it.");
        text.append(line).append("\n");
    }
    return text;
}

} // namespace outbox::cli
