// Why a tick has no action.
//
// The worker confirms each input. If it does not, a ping follows the input up the link, and the hub
// answers that itself. So a ping that is late blames the link, and one that is not blames the
// worker.
#pragma once

#include <string_view>

#include "tempoact/detail/dialler.hpp"

namespace tempoact::detail {

struct Stall {
    static Stall of(const Error& error) noexcept {
        const std::string& code = error.code();
        if (code == "model_error") return {"model_error", &error};
        if (code == "lost") return {"dead_worker", &error};
        const bool is_input = code == "bad_input" || code == "bad_message" || code == "too_large";
        return {is_input ? "bad_observation" : "lost_server", &error};
    }

    /// An outage's cause may show only after it has begun.
    int certainty() const noexcept {
        if (reason == "unanswered" || reason == "starting" || reason == "stalled") return 0;
        return reason == "slow_link" || reason == "slow_model" ? 1 : 2;
    }

    std::string_view reason;
    const Error* error = nullptr;
};

/// Made in advance, since a tick could not make them.
struct Stalls {
    Error starting{"loading", "the first actions are still on their way"};
    Error stalled{"timeout", "the loop did not tick until its actions were too old"};
    Error unanswered{"timeout", "the model's worker has not answered in time"};
    Error slow_link{"timeout", "the link is too slow for an action to come in time"};
    Error slow_model{"timeout", "the model is too slow or too busy for an action to come in time"};
    Error disconnected{"disconnected", "the server does not answer"};
};

/// What one session's feed has seen.
struct Evidence {
    static constexpr double ping_after_s = 0.02;
    static constexpr double link_delay_s = 0.5;  // by when a server that is gone has missed a beat
    static constexpr double fault_lasts_s = 1;  // beyond a call of the model, unless it comes again

    /// `excuse` is the loop's own reason, if it has one. Nothing before `since` counts.
    Stall explain(double now, double since, Stall excuse, const Stalls& stalls) const noexcept {
        if (fault && fault_at >= since && now < fault_at + fault_lasts_s + model_s) {
            return Stall::of(*fault);
        }
        const Stall unknown = excuse.error ? excuse : Stall{"unanswered", &stalls.unanswered};
        double on_link_s = link_s, held_s = now - std::max(held_at, since);
        if (const double unconfirmed_s = now - unconfirmed_at;
            unconfirmed_s > ping_after_s + 2 * link_s) {
            const bool is_on_link = reached_hub_at == never && now < heard_at + link_delay_s;
            if (!is_on_link || unconfirmed_s <= ping_after_s + link_delay_s) return unknown;
            on_link_s = unconfirmed_s;
            held_s = 0;
        }
        const double in_model_s = std::max(model_s, held_s);
        if (on_link_s + in_model_s <= allowed_s && (excuse.error || held_s < 0)) return unknown;
        if (on_link_s > std::max(in_model_s, allowed_s / 2))
            return {"slow_link", &stalls.slow_link};
        return {"slow_model", &stalls.slow_model};
    }

    double allowed_s = 0;  // from an observation to its chunk
    std::optional<Error> fault;
    double fault_at = -never;
    double link_s = 0, model_s = 0;  // as last measured
    double held_at = never;          // since when the worker has had an observation to run
    double unconfirmed_at = never, reached_hub_at = never;  // of the input that is awaited
    double heard_at = -never;                               // from the hub
    double well_at = -never;  // of the last observation whose chunk came in time
};

/// Gathers the evidence, on the I/O thread.
class Diagnosis {
public:
    explicit Diagnosis(double allowed_s) { evidence.allowed_s = allowed_s; }

    Evidence evidence;

    void note_fault(const Error& error, double now) {
        evidence.fault = error;
        evidence.fault_at = now;
        rest();
    }

    void note_held(double now) { evidence.held_at = std::min(evidence.held_at, now); }

    void note_upload(double upload_s) {
        evidence.link_s = std::max(evidence.link_s, upload_s - worker_delay_s_);
    }

    /// Call this before the guard sees it.
    void note_chunk(double link_s, double model_s, double observed_at) {
        const double delay_s = std::min(std::exchange(worker_delay_s_, 0), link_s);
        evidence.link_s = link_s - delay_s;
        evidence.model_s = model_s + delay_s;
        const bool is_in_time = link_s + model_s <= evidence.allowed_s;
        if (is_in_time) evidence.well_at = observed_at;
        if (is_in_time || (evidence.fault && evidence.fault->code() != "lost"))
            evidence.fault.reset();
        rest();
    }

    /// The worker has no observation to run.
    void rest() { evidence.held_at = never; }

    /// Call this before and after sending.
    void follow(Dialler& dialler, const Remote& remote, double now) {
        evidence.heard_at = dialler.heard_at;
        if (remote.has_delivered_all() || !remote.delay.empty() ||
            remote.is_acknowledged(awaited_id_)) {
            if (evidence.unconfirmed_at != never) {
                worker_delay_s_ = std::max(0.0, now - evidence.reached_hub_at);
            }
            evidence.unconfirmed_at = never;
        }
        if (evidence.unconfirmed_at == never || !remote.is_attached) {
            ping_ = 0;
            evidence.reached_hub_at = never;
        } else if (!ping_ && now >= evidence.unconfirmed_at + Evidence::ping_after_s) {
            ping_ = dialler.ping();
        } else if (ping_ && dialler.answered_ping >= ping_) {
            evidence.reached_hub_at = std::min(evidence.reached_hub_at, now);
        }
        if (evidence.unconfirmed_at == never && !remote.has_delivered_all()) {
            awaited_id_ = remote.last_id();
            evidence.unconfirmed_at = now;
        }
        if (!remote.delay.empty()) {
            note_fault({"lost", "it waits for another worker: " + remote.delay}, now);
        } else if (now >= evidence.reached_hub_at + worker_silence_s) {
            const std::string& worker = remote.assigned->worker;
            note_fault({"lost", "worker " + worker + " does not answer: it is dead or frozen"},
                       now);
        }
    }

private:
    static constexpr double worker_silence_s = 0.25;

    std::int64_t awaited_id_ = 0;
    std::int64_t ping_ = 0;
    double worker_delay_s_ = 0;  // from the hub to the last confirmation, as far as is known
};

}  // namespace tempoact::detail
