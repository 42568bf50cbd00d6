// One end of a link: messages arrive once and in order, or the link fails as a whole.
#pragma once

#include <deque>
#include <random>
#include <utility>

#include "tempoact/detail/payload.hpp"

namespace tempoact::detail {

inline constexpr std::int64_t protocol_version = 1;
inline constexpr double beat_s = 0.25;

inline Bytes random_bytes(std::size_t count) {
    std::random_device source;
    Bytes bytes(count);
    for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(source());
    return bytes;
}

struct Outgoing {
    Bytes header;
    std::shared_ptr<const Parts> parts;
};

struct Incoming {
    explicit Incoming(Parts frames) {
        Value decoded = Decoder::decode(frames.front());
        List& header = decoded.as<List>();
        if (header.size() != 6 || header[0].integer() != protocol_version) {
            throw Error("unsupported_version", "the server speaks another version of the protocol");
        }
        link = header[1].as<Bytes>();
        seq = header[2].integer();
        ack = header[3].integer();
        type = header[4].text();
        fields = std::move(header[5]);
        frames.erase(frames.begin());
        parts = std::move(frames);
    }

    Error error() const { return {fields["code"].text(), fields["message"].text()}; }

    Bytes link;
    std::int64_t seq;
    std::int64_t ack;
    std::string type;
    Value fields;
    Parts parts;
};

/// ZeroMQ loses messages when it reconnects, but never reorders them. So a gap in the numbers
/// proves a loss, and nothing is resent on a guess.
class Link {
public:
    const Bytes& token() const { return token_; }

    /// Counted in beats, so that a stall of this process is not taken for the hub's.
    double silent_s() const { return beat_s * static_cast<double>(beats_ - heard_at_beat_); }

    /// The age of the oldest message that the hub has not acknowledged.
    double unacked_s() const {
        return unacked_.empty() ? 0 : beat_s * static_cast<double>(beats_ - unacked_.front().beat);
    }

    std::size_t unacked_bytes() const { return unacked_bytes_; }

    void send(std::string type, Map fields = {}, std::shared_ptr<const Parts> parts = nullptr) {
        unacked_.push_back({++sent_, beats_, std::move(type), std::move(fields), std::move(parts)});
        unacked_bytes_ += unacked_.back().nbytes = transmit(unacked_.back());
    }

    /// Returns whether the packet holds the next message.
    bool receive(const Incoming& packet) {
        heard_at_beat_ = beats_;
        for (; !unacked_.empty() && unacked_.front().seq <= packet.ack; unacked_.pop_front()) {
            unacked_bytes_ -= unacked_.front().nbytes;
        }
        if (packet.type == "Beat") {
            if (packet.fields["resend"].as<bool>() && !std::exchange(has_resent_, true)) {
                for (const Message& message : unacked_) transmit(message);
            }
        } else if (packet.seq == received_ + 1) {
            ++received_;
            return true;
        }
        if (packet.seq > received_ && !std::exchange(has_asked_, true)) transmit_beat(true);
        return false;
    }

    /// Call this every `beat_s`.
    void beat() {
        ++beats_;
        has_asked_ = has_resent_ = false;
        transmit_beat(false);
    }

    std::vector<Outgoing> take_outgoing() { return std::exchange(outgoing_, {}); }

private:
    struct Message {
        std::int64_t seq;
        std::int64_t beat;
        std::string type;
        Map fields;
        std::shared_ptr<const Parts> parts;
        std::size_t nbytes = 0;
    };

    static constexpr std::size_t fields_bytes = 2048;  // that a message's map holds, generously

    /// Returns how much memory the message holds.
    std::size_t transmit(const Message& message) {
        List header{protocol_version, token_, message.seq, received_, message.type, message.fields};
        outgoing_.push_back({Encoder::encode(std::move(header)), message.parts});
        std::size_t nbytes = fields_bytes + outgoing_.back().header.size();
        if (message.parts) {
            for (const Bytes& part : *message.parts) nbytes += part.size();
        }
        return nbytes;
    }

    void transmit_beat(bool resend) {
        transmit({sent_, beats_, "Beat", Map{{"resend", resend}}, nullptr});
    }

    Bytes token_ = random_bytes(16);
    std::int64_t sent_ = 0;
    std::int64_t received_ = 0;
    std::int64_t beats_ = 0;
    std::int64_t heard_at_beat_ = 0;
    bool has_asked_ = false;  // since the last beat
    bool has_resent_ = false;
    std::deque<Message> unacked_;
    std::size_t unacked_bytes_ = 0;
    std::vector<Outgoing> outgoing_;
};

}  // namespace tempoact::detail
