// Gets a control loop another session, when its own has ended or its server has forgotten it.
#pragma once

#include "tempoact/detail/dialler.hpp"

namespace tempoact::detail {

/// Whether a session's end was wanted, or its own fault.
inline bool is_final(const std::optional<Ending>& ended) {
    return ended && (ended->reason == "closed" || ended->reason == "end_of_stream" ||
                     ended->reason == "poisoned");
}

class Reopener {
public:
    Reopener(Dialler& dialler, Spec spec) : dialler_(dialler), spec_(std::move(spec)) {}

    std::optional<Error> failure;  // of the last attempt

    /// Returns the session that should take over, once it is open.
    std::shared_ptr<Remote> poll(const Remote& current, double now) {
        if (current.is_attached || is_final(current.ended)) {
            cancel();
            return nullptr;
        }
        detached_at_ = std::min(detached_at_, now);
        try {
            const bool is_lost = current.ended || now >= detached_at_ + resume_patience_s;
            if (!attempt_ && is_lost && now >= retry_at_) attempt_ = dialler_.open(spec_);
            if (attempt_) attempt_->check_open();
            if (!attempt_ || !attempt_->assigned) return nullptr;
            check_cadence(*attempt_->assigned, *current.assigned);
        } catch (const Error& error) {
            close_attempt();
            failure = Error(error.code(), std::string("reopening failed: ") + error.what());
            retry_at_ = now + beat_s;
            return nullptr;
        }
        auto opened = std::exchange(attempt_, nullptr);
        cancel();
        return opened;
    }

    void cancel() {
        close_attempt();
        failure.reset();
        detached_at_ = never;
    }

private:
    // A restarted hub would wait a whole lease for a worker that is gone too.
    static constexpr double resume_patience_s = 1;

    /// The robot ticks on at the old rate, which would play another at the wrong speed.
    static void check_cadence(const Assignment& now, const Assignment& before) {
        if (now.actions != before.actions) {
            throw Error("bad_config", "the server's model now declares other actions");
        }
        if (now.chunk_items == before.chunk_items && now.rate == before.rate) return;
        const auto describe = [](const Assignment& each) {
            return std::to_string(each.chunk_items) + " at " + std::to_string(each.rate) + " Hz";
        };
        throw Error("bad_config", "the server now makes chunks of " + describe(now) +
                                      ", and this loop plays " + describe(before));
    }

    void close_attempt() {
        if (attempt_) std::exchange(attempt_, nullptr)->close();
    }

    Dialler& dialler_;
    Spec spec_;
    std::shared_ptr<Remote> attempt_;
    double detached_at_ = never;
    double retry_at_ = -never;
};

}  // namespace tempoact::detail
