// The header to include: a client of a tempoact server, with its sessions and control loops.
#pragma once

#include "tempoact/control_loop.hpp"
#include "tempoact/session.hpp"

namespace tempoact {

/// One connection, with a thread of its own. Any thread may use it. The connection lasts until
/// the client and all that it opened are gone.
class Client {
public:
    /// Waits for the server's greeting.
    explicit Client(const std::string& address, const ClientOptions& options = {}) {
        detail::require(options.timeout_s > 0, "timeout_s", "a positive number of seconds");
        connection_ = std::make_shared<detail::Connection>(address, options);
        connection_->wait(connection_->deadline(), [&dialler = connection_->dialler] {
            if (dialler.fault) throw *dialler.fault;
            return dialler.limits.has_value();
        });
    }

    Session open(const SessionOptions& options = {}) const { return {connection_, options}; }

    /// Every observation must have the example's keys, types and shapes.
    ControlLoop control(const Value& example, const ControlOptions& options = {}) const {
        return {connection_, example, options};
    }

private:
    std::shared_ptr<detail::Connection> connection_;
};

}  // namespace tempoact
