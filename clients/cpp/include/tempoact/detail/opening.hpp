// From options to an open session.
#pragma once

#include <cmath>

#include "tempoact/detail/connection.hpp"

namespace tempoact::detail {

inline void require(bool is_valid, const std::string& name, const std::string& wanted) {
    if (!is_valid) throw Error("bad_input", name + " must be " + wanted);
}

inline bool is_positive(std::optional<double> number) {
    return !number || (*number > 0 && std::isfinite(*number));
}

inline Spec make_spec(const OpenOptions& options, Priority usual_priority) {
    require(is_positive(options.rate), "rate", "a positive number of items a second");
    constexpr const char* priorities[] = {"high", "normal", "bulk"};
    const auto priority = static_cast<std::size_t>(options.priority.value_or(usual_priority));
    Map fields{{"model", options.model},
               {"label", options.label},
               {"seed", options.seed},
               {"rate", options.rate},
               {"priority", priorities[priority]}};
    return {std::move(fields), Payload(options.init)};
}

/// Returns the session once it has a worker or has ended. A failure leaves none behind.
inline std::shared_ptr<Remote> try_opening(Connection& connection, const Spec& spec,
                                           double deadline) {
    Dialler& dialler = connection.dialler;
    connection.wait(deadline, [&] { return dialler.can_open(); });
    const auto remote = connection.call([&] {
        dialler.fault.reset();
        return dialler.open(spec);
    });
    // An Open that the hub cannot read is answered by a Fault, which names no session.
    connection.wait_until(deadline, [&] { return remote->assigned || remote->ended || dialler.fault; });
    const bool is_answered = connection.call([&] {
        if (remote->assigned || remote->ended) return true;
        remote->close();
        if (dialler.fault) throw *dialler.fault;
        if (remote->is_queued) throw Error("timeout", "the session waited in the admission queue");
        return false;
    });
    if (!is_answered) throw connection.timeout();
    return remote;
}

/// Asks again while the server is loading. If time runs out first, that is the error.
inline std::shared_ptr<Remote> open_session(Connection& connection, const Spec& spec) {
    for (const double deadline = connection.deadline();;) {
        const auto remote = try_opening(connection, spec, deadline);
        if (connection.call([&] { return remote->assigned.has_value(); })) return remote;
        const Error& error = remote->ended->error;  // which no longer changes
        if (error.code() != "loading" || now_s() + 2 * beat_s > deadline) throw error;
        std::this_thread::sleep_for(std::chrono::duration<double>(beat_s));
    }
}

}  // namespace tempoact::detail
