// The DEALER socket that dials a hub. It never blocks, except in `wait`.
#pragma once

#include <cmath>
#include <zmq.hpp>

#include "tempoact/detail/bell.hpp"
#include "tempoact/detail/keys.hpp"
#include "tempoact/detail/link.hpp"
#include "tempoact/options.hpp"

namespace tempoact::detail {

/// Whether only this host can reach the address. A name is never looked up.
inline bool is_loopback(const std::string& address) {
    if (address.rfind("ipc://", 0) == 0) return true;
    const std::size_t start = address.find("://") + 3;
    const std::string host = address.substr(start, address.rfind(':') - start);
    const bool is_numeric = host.find_first_not_of("0123456789.") == host.npos;
    return host == "localhost" || host == "[::1]" || (is_numeric && host.rfind("127.", 0) == 0);
}

class Socket {
public:
    Socket(std::string address, const ClientOptions& options) try {
        if (address.find("://") == address.npos) address = "tcp://" + address;
        if (options.key.empty() && !options.insecure && !is_loopback(address)) {
            throw Error("bad_config",
                        address + " is not a loopback address: give a key " +
                            "(see tempoact keygen), or allow plain text with insecure");
        }
        if (!options.key.empty()) {
            const Keys keys = read_keys(options.key);
            dealer_.set(zmq::sockopt::curve_publickey, keys.public_key);
            dealer_.set(zmq::sockopt::curve_secretkey, keys.secret_key);
            dealer_.set(zmq::sockopt::curve_serverkey, keys.hub_key);
        }
        dealer_.set(zmq::sockopt::linger, 0);
        dealer_.set(zmq::sockopt::sndhwm, 4096);
        dealer_.set(zmq::sockopt::rcvhwm, 256);
        dealer_.set(zmq::sockopt::ipv6, address.find('[') != address.npos);
        dealer_.set(zmq::sockopt::tcp_keepalive, 1);
        // After a drop-out, TCP's own retries would be up to minutes apart.
        dealer_.set(zmq::sockopt::tcp_maxrt, 10'000);
        dealer_.set(zmq::sockopt::connect_timeout, 2'500);
        dealer_.connect(address);
    } catch (const zmq::error_t& error) {
        throw Error("bad_config", "cannot connect to '" + address + "': " + error.what());
    }

    /// A packet that finds the queue full is dropped whole, and the link sends it again.
    void send(const Outgoing& packet) {
        std::size_t left = packet.parts ? packet.parts->size() : 0;
        const auto send_frame = [&](const Bytes& frame) {
            const auto more = left-- ? zmq::send_flags::sndmore : zmq::send_flags::none;
            return dealer_.send(zmq::buffer(frame), zmq::send_flags::dontwait | more).has_value();
        };
        if (!send_frame(packet.header) || !packet.parts) return;
        for (const Bytes& part : *packet.parts) send_frame(part);
    }

    /// The frames of a waiting packet, or none.
    Parts receive() {
        Parts frames;
        for (zmq::message_t frame; dealer_.recv(frame, zmq::recv_flags::dontwait);) {
            const auto* data = frame.data<std::uint8_t>();
            frames.emplace_back(data, data + frame.size());
            if (!frame.more()) break;
        }
        return frames;
    }

    /// Returns early for a packet, or for `wake`.
    void wait(double seconds) {
        zmq::pollitem_t items[] = {{dealer_.handle(), 0, ZMQ_POLLIN, 0},
                                   {nullptr, bell_.descriptor(), ZMQ_POLLIN, 0}};
        zmq_poll(items, 2, std::lround(std::ceil(std::max(0.0, seconds) * 1000)));
        if (items[1].revents) bell_.silence();
    }

    /// The one call that other threads may make.
    void wake() noexcept { bell_.ring(); }

private:
    zmq::context_t context_;
    zmq::socket_t dealer_{context_, zmq::socket_type::dealer};
    Bell bell_;
};

}  // namespace tempoact::detail
