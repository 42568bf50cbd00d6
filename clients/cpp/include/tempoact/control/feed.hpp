// Sends a control loop's observations to one session, and turns its chunks into plans.
//
// It runs on the I/O thread, and fetches each observation by a timer: for a tick to wake that
// thread would take a system call. Only a tick that is going to wait for its own action does.
#pragma once

#include <map>

#include "tempoact/control/exchange.hpp"
#include "tempoact/control/pacing.hpp"

namespace tempoact::detail {

class Feed {
public:
    Feed(const ControlOptions& options, const Cadence& cadence, Exchange& exchange,
         Dialler& dialler, const Assignment& assigned)
        : options_(options),
          cadence_(cadence),
          exchange_(exchange),
          dialler_(dialler),
          planner_(options, cadence, assigned) {}

    Counters counters;
    double answered_at = -never;  // of the newest observation that got a chunk or an error
    std::optional<Error> misfit;  // for as long as a restarted server has another robot's model

    const Evidence& evidence() const { return diagnosis_.evidence; }
    double withdraw_at() const { return is_offered_ ? last_.stale_at : never; }

    /// Starts on a session. Its first chunk will report `reset`.
    void attach(Remote& remote, std::string reset) {
        remote_ = &remote;
        remote.steps_only = options_.wait_s.has_value();
        may_misfit_ = !reset.empty();
        misfit.reset();
        diagnosis_ = Diagnosis(cadence_.allowed_s);
        reset_ = std::move(reset);
        pacing_ = Pacing(options_, cadence_);
        unanswered_.clear();
        is_offered_ = has_answered_ = false;
        round_trip_s_ = never;
        last_ = {};
    }

    /// Forgets all that was observed before `at`, and wants a chunk however many actions are left.
    void prime(double at) {
        primed_at_ = at;
        remote_->refusals.clear();
        diagnosis_.evidence.fault.reset();
        diagnosis_.rest();
        withdraw();
    }

    bool is_primed() const { return plan_.observed_at >= primed_at_; }

    /// Sends what is due, and returns when the next send could be.
    double poll(double now) {
        follow_ticks();
        take_refusals(now);
        follow_last(now);
        for (Chunk& chunk : std::exchange(remote_->chunks, {})) take(chunk, now);
        if (remote_->ended) return never;
        remote_->next_chunk_due_at = now + left_s(now) - cadence_.seconds(cadence_.prefetch);
        remote_->report();
        if (!last_.id)
            last_ = {remote_->submit("pause", Payload()), {}, now, remote_->assigned->epoch};
        const double send_at = options_.wait_s ? send_at_once(now) : send_ahead(now);
        diagnosis_.follow(dialler_, *remote_, now);
        return send_at;
    }

private:
    /// For ticks that wait. An observation is of use only until its tick has given up.
    double send_at_once(double now) {
        is_offered_ &= unanswered_.count(last_.id) > 0;
        if (has_fresh_observation() && now >= moment().at + stale_s()) {
            is_untried_ = false;
            ++counters.stale;
        } else if (has_fresh_observation() && last_.confirmed_at != never && !rests(now)) {
            send(now);
        }
        if (now >= last_.stale_at) withdraw();
        return now;
    }

    double send_ahead(double now) {
        const bool is_urgent = !is_primed() || !progress().can_play(plan_);
        const double quiet_until = is_urgent ? now : now + left_s(now) - pacing_.send_below_s();
        if (quiet_until > now) {
            withdraw();
            diagnosis_.rest();
        } else {
            if (has_fresh_observation() && now >= next_send_at(now)) send(now);
            // Whatever credit the server knows of is void.
            const bool is_hungry = is_urgent || !has_answered_ || !cadence_.prefetch;
            if (is_offered_ && is_hungry) remote_->report(/*hungry=*/true);
        }
        return std::max(quiet_until, next_send_at(now));
    }

    static constexpr std::size_t remembered_observations = 4096;
    static constexpr double misfit_retry_s = 2;
    // For a shorter one, a Grant would be a large part of a tick's cost.
    static constexpr double confirmed_wait_s = 0.01;

    struct Sent {
        std::int64_t id = 0;
        std::optional<Moment> moment;  // none for the pause that measures the round trip
        double at = -never;
        std::int64_t epoch = 0;
        double stale_at = never;
        bool gets_grant = true;  // as it arrives, so that its upload can be timed
        double confirmed_at = never;
        bool is_refused = false;
    };

    const Progress& progress() const { return exchange_.progress.current(); }
    const Moment& moment() const { return exchange_.observation.current().moment; }

    /// How long the plan will last.
    double left_s(double now) const {
        if (!progress().can_play(plan_)) return 0;
        const double ticks = static_cast<double>(plan_.end_tick - progress().next_tick);
        return std::max(0.0, std::min(ticks / cadence_.tick_rate, plan_.expires_at - now));
    }

    // Observations.

    void follow_ticks() {
        const double restarted_at = progress().restarted_at;
        exchange_.progress.update();
        is_untried_ |= exchange_.observation.update();
        if (progress().restarted_at == restarted_at) return;
        withdraw();
        diagnosis_.rest();
    }

    /// If a later tick has passed over its observation, the next will have a fresher one.
    bool has_fresh_observation() const {
        return is_untried_ && moment().episode == progress().episode &&
               moment().at >=
                   std::max({progress().observed_at, progress().restarted_at, primed_at_});
    }

    void follow_last(double now) {
        if (!last_.id || last_.confirmed_at != never) return;
        if (remote_->is_acknowledged(last_.id) || remote_->has_delivered_all()) {
            last_.confirmed_at = now;
            diagnosis_.follow(dialler_, *remote_, now);
            if (unanswered_.count(last_.id)) {
                unanswered_[last_.id] = last_;
                if (!last_.is_refused) diagnosis_.note_held(now);
            }
            if (!last_.gets_grant && !last_.is_refused) return;
            if (last_.epoch != remote_->assigned->epoch) return;  // it has waited for a worker too
            diagnosis_.note_upload(now - last_.at);
            round_trip_s_ = std::min(round_trip_s_, now - last_.at);
            pacing_.upload.add(now - last_.at);
        } else if (now > last_.stale_at) {
            withdraw();  // or a new owner would be sent it again
        }
    }

    /// A starving robot would ask a misfit without a pause, for chunks that it drops.
    bool rests(double now) const { return misfit && now < last_.at + misfit_retry_s; }

    /// Of the newest observation. `prime` waits for as long as it takes.
    double stale_s() const { return moment().at == primed_at_ ? never : pacing_.stale_s(); }

    double next_send_at(double now) const {
        if (!remote_->has_delivered_all()) return never;
        if (!last_.moment) return -never;
        if (rests(now)) return last_.at + misfit_retry_s;
        const bool replaces = is_offered_ && unanswered_.count(last_.id);
        const bool has_moved = cadence_.step_of(progress().next_tick) != last_.moment->step;
        return last_.at + pacing_.gap_s(replaces, has_moved);
    }

    void send(double now) {
        is_untried_ = false;
        const std::int64_t left = steps_left();
        Map observed{{"at_s", moment().at}, {"step", moment().step}, {"left", left}};
        const bool confirm = !options_.wait_s || stale_s() >= confirmed_wait_s;
        observed.emplace("confirm", confirm);
        if (stale_s() != never) observed.emplace("stale_s", stale_s());
        const char* mode = options_.wait_s ? "step" : "once";
        try {
            const auto id = remote_->submit(mode, Payload(make_input(left)), std::move(observed));
            last_ = {id, moment(), now, remote_->assigned->epoch, moment().at + stale_s(), confirm};
        } catch (const Error& error) {
            const std::string place = "at step " + std::to_string(moment().step) + ", ";
            fail(Error(error.code(), place + error.what()), moment().at, now);
            return;
        }
        is_offered_ = true;
        unanswered_[last_.id] = last_;
        if (unanswered_.size() > remembered_observations) unanswered_.erase(unanswered_.begin());
    }

    Value make_input(std::int64_t left) const {
        Value input = exchange_.observation.current().value;
        if (!input.is<Map>()) input = Map{{"observation", input}};
        check_finite(input, options_.allow_nonfinite);
        const auto delay = static_cast<std::int64_t>(std::ceil(pacing_.delay_s() * cadence_.rate));
        Map control{{"episode", moment().episode},
                    {"step", moment().step},
                    {"delay", options_.wait_s  ? 0
                              : cadence_.waits ? std::min(delay, left)
                                               : delay}};
        if (plan_.observed_at < progress().cleared_at) control.emplace("stopped", true);
        if (options_.horizon) control.emplace("horizon", options_.horizon);
        input.as<Map>().emplace("control", std::move(control));
        return input;
    }

    std::int64_t steps_left() const {
        if (!progress().can_play(plan_)) return 0;
        const auto life =
            static_cast<std::int64_t>((plan_.expires_at - moment().at) * cadence_.rate);
        return std::max<std::int64_t>(
            0, std::min(cadence_.step_of(plan_.end_tick) - moment().step, life));
    }

    /// An observation that arrived during a step would be stale by the next one.
    void withdraw() {
        if (std::exchange(is_offered_, false) && !remote_->ended)
            remote_->submit("pause", Payload());
    }

    // Chunks.

    void take_refusals(double now) {
        for (const Refusal& refusal : std::exchange(remote_->refusals, {})) {
            const auto sent = unanswered_.find(refusal.input_id);
            const bool is_obsolete = sent != unanswered_.end() && !is_current(*sent->second.moment);
            counters.stale += refusal.stale;
            last_.is_refused |= refusal.input_id == last_.id;
            diagnosis_.rest();
            if (refusal.stale || is_obsolete) continue;
            fail(refusal.error, sent == unanswered_.end() ? -never : sent->second.moment->at, now);
        }
    }

    void fail(const Error& error, double observed_at, double now) {
        diagnosis_.note_fault(error, now);
        exchange_.error.publish(error);
        answered_at = std::max(answered_at, observed_at);
    }

    bool is_current(const Moment& moment) const {
        return moment.episode == progress().episode &&
               moment.at >= std::max(primed_at_, progress().restarted_at);
    }

    void take(Chunk& chunk, double now) {
        if (chunk.reset.empty()) chunk.reset = reset_;
        reset_.clear();
        has_answered_ = true;
        std::int64_t passed = chunk.items;
        if (const auto found = unanswered_.find(chunk.input_id); found != unanswered_.end()) {
            const Moment& moment = *found->second.moment;
            const ChunkInfo info = measure(chunk, found->second, now);
            if (moment.episode == progress().episode) {
                adopt(chunk.data, info, moment, now);
                answered_at = std::max(answered_at, moment.at);
                passed = cadence_.step_of(progress().next_tick) - moment.step;
                const bool was_adopted = plan_.observed_at == moment.at;
                if (was_adopted && passed >= chunk.items) check_length(chunk, moment, now);
            }
        }
        unanswered_.erase(unanswered_.begin(), unanswered_.upper_bound(chunk.input_id));
        counters.skipped += std::min({chunk.items, cadence_.horizon, passed});
        counters.state_losses += !chunk.reset.empty();
        ++counters.chunks;
    }

    /// Nothing else would explain a chunk that comes in time, and yet has no row left.
    void check_length(const Chunk& chunk, const Moment& moment, double now) {
        if (chunk.items >= cadence_.horizon || now - moment.at > cadence_.allowed_s) return;
        const std::string text = "the model's chunk has only " + std::to_string(chunk.items) +
                                 " actions, whose steps had passed: give more, or wait_s";
        diagnosis_.note_fault({"model_error", text}, now);
    }

    /// No clocks are compared. A confirmation takes half of the shortest round trip.
    ChunkInfo measure(const Chunk& chunk, const Sent& sent, double now) {
        const Moment& moment = *sent.moment;
        const double network_s = std::max(0.0, now - moment.at - chunk.queue_s - chunk.compute_s);
        const double upload_s =
            sent.confirmed_at == never
                ? network_s / 2
                : std::clamp(sent.confirmed_at - round_trip_s_ / 2 - moment.at, 0.0, network_s);
        if (!options_.wait_s) {
            pacing_.delay.add(now - moment.at);
            pacing_.service.add(chunk.compute_s + network_s - upload_s);
        }
        const double link_s =
            std::max(0.0, network_s - (sent.at - moment.at));  // less its wait here
        diagnosis_.note_chunk(link_s, chunk.queue_s + chunk.compute_s, moment.at);
        return {counters.chunks, moment.episode, moment.step,     chunk.version,       chunk.reset,
                upload_s,        chunk.queue_s,  chunk.compute_s, network_s - upload_s};
    }

    void adopt(const Value& data, const ChunkInfo& info, const Moment& moment, double now) {
        try {
            plan_ = planner_.make(data, info.step);
        } catch (const ShapeError& error) {
            if (may_misfit_)
                misfit = Error("bad_config", std::string("reopening failed: ") + error.what());
            if (!may_misfit_ && is_current(moment)) fail(error, moment.at, now);
            return;
        } catch (const Error& error) {
            if (is_current(moment)) fail(error, moment.at, now);
            return;
        }
        may_misfit_ = false;
        misfit.reset();
        plan_.chunk = info;
        plan_.observed_at = moment.at;
        plan_.expires_at = moment.at + pacing_.max_age_s();
        exchange_.plan.publish(plan_);
    }

    const ControlOptions& options_;
    const Cadence& cadence_;
    Exchange& exchange_;
    Dialler& dialler_;
    Planner planner_;
    Plan plan_;
    double primed_at_ = -never;
    bool is_untried_ = false;  // the newest observation has been neither sent nor refused

    // Of the session.
    Remote* remote_ = nullptr;
    std::string reset_;
    Pacing pacing_{options_, cadence_};
    Diagnosis diagnosis_{cadence_.allowed_s};
    bool may_misfit_ = false;
    Sent last_;
    std::map<std::int64_t, Sent> unanswered_;
    bool is_offered_ = false;  // the server may still hold an observation
    bool has_answered_ = false;
    double round_trip_s_ = never;
};

}  // namespace tempoact::detail
