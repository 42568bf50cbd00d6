// Sends a control loop's observations to one session, and turns its chunks into plans.
//
// It runs on the I/O thread, and fetches each observation by a timer: for a tick to wake that
// thread would take a system call.
#pragma once

#include <map>

#include "tempoact/control/exchange.hpp"
#include "tempoact/control/pacing.hpp"

namespace tempoact::detail {

class Feed {
public:
    Feed(const ControlOptions& options, const Cadence& cadence, Exchange& exchange)
        : options_(options), cadence_(cadence), exchange_(exchange), planner_(options, cadence) {}

    Counters counters;

    /// Starts on a session. Its first chunk will report `reset`.
    void attach(Remote& remote, std::string reset) {
        remote_ = &remote;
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
        withdraw();
    }

    bool is_primed() const { return plan_.observed_at >= primed_at_; }

    /// Sends what is due, and returns when the next send could be.
    double poll(double now) {
        follow_ticks();
        follow_last(now);
        take_answers(now);
        if (remote_->ended) return never;
        remote_->next_chunk_due_at = now + left_s(now) - cadence_.seconds(cadence_.prefetch);
        remote_->report();
        if (!last_.id) last_ = {remote_->submit("pause", Payload()), {}, now, remote_->assigned->epoch};

        const bool is_urgent = !is_primed() || plan_.chunk.episode != progress().episode;
        const double quiet_until = is_urgent ? now : now + left_s(now) - pacing_.send_below_s();
        if (quiet_until > now) {
            withdraw();
        } else {
            if (has_fresh_observation() && now >= next_send_at()) send(now);
            // Whatever credit the server knows of is void.
            const bool is_hungry = is_urgent || !has_answered_ || !cadence_.prefetch;
            if (is_offered_ && is_hungry) remote_->report(/*hungry=*/true);
        }
        return std::max(quiet_until, next_send_at());
    }

private:
    static constexpr std::size_t remembered_observations = 4096;

    struct Sent {
        std::int64_t id = 0;
        std::optional<Moment> moment;  // none for the pause that measures the round trip
        double at = -never;
        std::int64_t epoch = 0;
        double stale_at = never;
        double confirmed_at = never;
    };

    const Progress& progress() const { return exchange_.progress.current(); }
    const Moment& moment() const { return exchange_.observation.current().moment; }

    /// How long the plan will last.
    double left_s(double now) const {
        if (plan_.chunk.episode != progress().episode) return 0;
        const double ticks = static_cast<double>(plan_.end_tick - progress().next_tick);
        return std::max(0.0, std::min(ticks / cadence_.tick_rate, plan_.expires_at - now));
    }

    // Observations.

    void follow_ticks() {
        const std::int64_t episode = progress().episode;
        exchange_.progress.update();
        is_untried_ |= exchange_.observation.update();
        if (progress().episode != episode) withdraw();
    }

    /// If a later tick has passed over its observation, the next will have a fresher one.
    bool has_fresh_observation() const {
        return is_untried_ && moment().episode == progress().episode &&
               moment().at >= std::max(progress().observed_at, primed_at_);
    }

    void follow_last(double now) {
        if (!last_.id || last_.confirmed_at != never) return;
        if (remote_->has_delivered_all()) {
            last_.confirmed_at = now;
            if (unanswered_.count(last_.id)) unanswered_[last_.id] = last_;
            if (last_.epoch != remote_->assigned->epoch) return;  // it has waited for a worker too
            round_trip_s_ = std::min(round_trip_s_, now - last_.at);
            pacing_.upload.add(now - last_.at);
        } else if (now > last_.stale_at) {
            withdraw();  // or a new owner would be sent it again
        }
    }

    double next_send_at() const {
        if (!remote_->has_delivered_all()) return never;
        if (!last_.moment) return -never;
        const bool replaces = is_offered_ && unanswered_.count(last_.id);
        const bool has_moved = cadence_.step_of(progress().next_tick) != last_.moment->step;
        return last_.at + pacing_.gap_s(replaces, has_moved);
    }

    void send(double now) {
        is_untried_ = false;
        const std::int64_t left = steps_left();
        Map observed{{"at_s", moment().at}, {"step", moment().step}, {"left", left}};
        const double stale_s = moment().at == primed_at_ ? never : pacing_.stale_s();  // prime waits
        if (stale_s != never) observed.emplace("stale_s", stale_s);
        try {
            const auto id = remote_->submit("once", Payload(make_input(left)), std::move(observed));
            last_ = {id, moment(), now, remote_->assigned->epoch, moment().at + stale_s};
        } catch (const Error& error) {
            const std::string place = "at step " + std::to_string(moment().step) + ", ";
            exchange_.error.publish(Error(error.code(), place + error.what()));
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
                    {"delay", cadence_.waits ? std::min(delay, left) : delay}};
        if (options_.horizon) control.emplace("horizon", options_.horizon);
        input.as<Map>().emplace("control", std::move(control));
        return input;
    }

    std::int64_t steps_left() const {
        if (plan_.chunk.episode != moment().episode) return 0;
        const auto life = static_cast<std::int64_t>((plan_.expires_at - moment().at) * cadence_.rate);
        return std::max<std::int64_t>(0, std::min(cadence_.step_of(plan_.end_tick) - moment().step, life));
    }

    /// An observation that arrived during a step would be stale by the next one.
    void withdraw() {
        if (std::exchange(is_offered_, false) && !remote_->ended) remote_->submit("pause", Payload());
    }

    // Chunks.

    void take_answers(double now) {
        for (const Refusal& refusal : std::exchange(remote_->refusals, {})) {
            const auto sent = unanswered_.find(refusal.input_id);
            const bool is_obsolete = sent != unanswered_.end() && !is_current(*sent->second.moment);
            counters.stale += refusal.stale;
            if (!refusal.stale && !is_obsolete) exchange_.error.publish(refusal.error);
        }
        for (Chunk& chunk : std::exchange(remote_->chunks, {})) take(chunk, now);
    }

    bool is_current(const Moment& moment) const {
        return moment.episode == progress().episode && moment.at >= primed_at_;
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
                adopt(chunk.data, info, moment);
                passed = cadence_.step_of(progress().next_tick) - moment.step;
            }
        }
        unanswered_.erase(unanswered_.begin(), unanswered_.upper_bound(chunk.input_id));
        counters.skipped += std::min({chunk.items, cadence_.horizon, passed});
        counters.state_losses += !chunk.reset.empty();
        ++counters.chunks;
    }

    /// No clocks are compared. A confirmation takes half of the shortest round trip.
    ChunkInfo measure(const Chunk& chunk, const Sent& sent, double now) {
        const Moment& moment = *sent.moment;
        const double network_s = std::max(0.0, now - moment.at - chunk.queue_s - chunk.compute_s);
        const double upload_s =
            sent.confirmed_at == never
                ? network_s / 2
                : std::clamp(sent.confirmed_at - round_trip_s_ / 2 - moment.at, 0.0, network_s);
        pacing_.delay.add(now - moment.at);
        pacing_.service.add(chunk.compute_s + network_s - upload_s);
        return {counters.chunks, moment.episode, moment.step,     chunk.version,       chunk.reset,
                upload_s,        chunk.queue_s,  chunk.compute_s, network_s - upload_s};
    }

    void adopt(const Value& data, const ChunkInfo& info, const Moment& moment) {
        try {
            plan_ = planner_.make(data, info.step);
        } catch (const Error& error) {
            if (is_current(moment)) exchange_.error.publish(error);
            return;
        }
        plan_.chunk = info;
        plan_.observed_at = moment.at;
        plan_.expires_at = moment.at + pacing_.max_age_s();
        exchange_.plan.publish(plan_);
    }

    const ControlOptions& options_;
    const Cadence& cadence_;
    Exchange& exchange_;
    Planner planner_;
    Plan plan_;
    double primed_at_ = -never;
    bool is_untried_ = false;  // the newest observation has been neither sent nor refused

    // Of the session.
    Remote* remote_ = nullptr;
    std::string reset_;
    Pacing pacing_{options_, cadence_};
    Sent last_;
    std::map<std::int64_t, Sent> unanswered_;
    bool is_offered_ = false;  // the server may still hold an observation
    bool has_answered_ = false;
    double round_trip_s_ = never;
};

}  // namespace tempoact::detail
