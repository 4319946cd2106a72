#include "cli/monitor/page.hpp"

#include <array>
#include <string_view>

#include <openssl/evp.h>
#include <openssl/sha.h>

// The build names these files as dependencies, and the assembler finds them on the include path.
#define PG_OUTBOX_EMBED(name, path)                                                                          \
    asm(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection");                      \
    extern "C" __attribute__((visibility("hidden"))) const char name[] // NOLINT(bugprone-macro-parentheses)

PG_OUTBOX_EMBED(outbox_page_html, "cli/monitor/page.html");
PG_OUTBOX_EMBED(outbox_page_css, "cli/monitor/page.css");
PG_OUTBOX_EMBED(outbox_page_js, "cli/monitor/page.js");

namespace outbox::cli {
namespace {

std::string hash_source(std::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
    EVP_Digest(text.data(), text.size(), digest.data(), nullptr, EVP_sha256(), nullptr);
    std::array<unsigned char, std::size_t{2} * SHA256_DIGEST_LENGTH> base64{};
    const int length = EVP_EncodeBlock(base64.data(), digest.data(), SHA256_DIGEST_LENGTH);
    return "'sha256-" + std::string(base64.begin(), base64.begin() + length) + "'";
}

} // namespace

std::string page_html() {
    std::string html = outbox_page_html;
    html.insert(html.find("</script>"), outbox_page_js);
    html.insert(html.find("</style>"), outbox_page_css);
    return html;
}

std::string page_policy() {
    return "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
           "frame-ancestors 'none'; style-src " +
           hash_source(outbox_page_css) + "; script-src " + hash_source(outbox_page_js);
}

} // namespace outbox::cli
