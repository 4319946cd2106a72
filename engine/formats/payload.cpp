#include "engine/formats/formats.hpp"

namespace outbox::formats {
namespace {

class PayloadFormat final : public Format {
public:
    explicit PayloadFormat(const Destination& destination) : destination_(destination) {}

    void write(const Event& event, MessageBuilder& out) override {
        set_bare_payload(destination_.carries_headers ? event : marker_.marked(event), destination_, out);
        write_plain_headers(event, destination_, headers_, out.message);
    }

private:
    Destination destination_;
    HeaderWriter headers_;
    RemovalMarker marker_;
};

} // namespace

std::unique_ptr<Format> make_payload(const FormatOptions& options, const Destination& destination) {
    if (std::ranges::any_of(payload_option_names(),
                            [&](std::string_view name) { return options.contains(name); }))
        return make_router(options, destination);
    return std::make_unique<PayloadFormat>(destination);
}

} // namespace outbox::formats
