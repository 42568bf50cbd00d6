// A control loop: each tick hands in an observation and gets an action, or its fallback and why.
#pragma once

#include "tempoact/control/controller.hpp"

namespace tempoact {

/// Use it from one thread at a time. Only `prime`, `close` and the destructor take a lock or
/// allocate.
class ControlLoop {
public:
    ControlLoop(ControlLoop&&) = default;
    ~ControlLoop() { close(); }

    /// Ticks a second.
    double rate() const noexcept { return controller_->cadence.tick_rate; }

    // These three are as of the last `tick` or `prime`. A loop that reopens gets another id.
    const std::string& id() const noexcept { return status().session; }
    const std::string& worker() const noexcept { return status().worker; }

    Counters counters() const noexcept {
        Counters all = status().counters;
        all.ticks = counters_.ticks;
        all.late = counters_.late;
        all.starved = counters_.starved;
        return all;
    }

    /// Hands in this tick's observation and gets its action. Call it `rate()` times a second.
    /// A robot needs a command whatever happens, so failures come back in `Tick::error`.
    Tick tick(const Value& observation) noexcept {
        double now = detail::now_s();
        const detail::Cadence& cadence = controller_->cadence;
        update();
        const std::int64_t number = progress_.next_tick, step = cadence.step_of(number);
        const Error* mismatch = layout_->check(observation);
        if (number == cadence.first_tick_of(step) || (cadence.waits && starves(now))) {
            if (controller_->options.wait_s) own_from_ = now;
            if (!mismatch) now = observe(observation, now);
        }

        Tick tick;
        tick.step = step;
        tick.connected = now < status().connected_until;
        tick.starved = starves(now);
        tick.error = mismatch ? mismatch : take_error(tick.connected);
        ++counters_.ticks;
        tick.starved ? fall_back(tick, mismatch, now) : play(tick, now);
        ticked_at_ = now;
        progress_.next_tick += !(tick.starved && cadence.waits);
        controller_->exchange.progress.publish(progress_);
        return tick;
    }

    /// Waits for a chunk made from this observation, so that the next tick is not starved.
    void prime(const Value& observation) {
        if (const Error* mismatch = layout_->check(observation)) throw *mismatch;
        detail::Exchange& exchange = controller_->exchange;
        std::string asked;
        if (latched_.error) progress_.cleared_at = progress_.restarted_at = detail::now_s();
        connection_->wait(connection_->deadline(), [&] {
            controller_->check_open();
            if (asked != controller_->session()) {  // at first, and after reopening
                asked = controller_->session();
                controller_->prime(progress_.observed_at = detail::now_s());
                copy(observation);
                exchange.progress.publish(progress_);
                exchange.error.update();
                connection_->wake();
            }
            exchange.status.update();
            if (exchange.error.update()) throw *exchange.error.current();
            if (controller_->misfit()) throw *controller_->misfit();
            return controller_->is_primed();
        });
        latched_ = {};
    }

    /// Starts a new episode at step 0. No action of an earlier one comes after this.
    void reset() noexcept {
        progress_ = {progress_.episode + 1, 0};
        restart();
    }

    /// Opens the latch. Actions come again with the next chunk.
    void clear() noexcept {
        if (!latched_.error) return;
        progress_.cleared_at = detail::now_s();
        restart();
    }

    /// It does not wait for the server. Later ticks play what is left, and have an error.
    void close() {
        if (!connection_) return;
        connection_->call([&] {
            controller_->close();
            detail::remove_where(connection_->tasks,
                                 [&](detail::Task* each) { return each == controller_.get(); });
        });
    }

private:
    friend class Client;

    static constexpr std::size_t cheap_copy_bytes = 64 * 1024;
    static constexpr double pace_window_s = 2;

    ControlLoop(std::shared_ptr<detail::Connection> connection, const Value& example,
                const ControlOptions& options)
        : connection_(std::move(connection)), layout_(std::make_unique<detail::Layout>(example)) {
        if (example.is<Map>() && example.as<Map>().count("control")) {
            throw Error("bad_input", "the key 'control' is reserved for the step and the delay");
        }
        const detail::Payload packed(example);
        connection_->call(
            [&] { packed.check_size(connection_->dialler.limits->max_message_bytes); });
        const detail::Spec spec = detail::control_spec(options);
        const auto remote = detail::open_session(*connection_, spec);
        connection_->call([&] {
            try {
                controller_ = std::make_unique<detail::Controller>(connection_->dialler, remote,
                                                                   spec, example, options);
            } catch (...) {
                remote->close();
                throw;
            }
            connection_->tasks.push_back(controller_.get());
            controller_->poll(detail::now_s());
        });
        controller_->exchange.status.update();
    }

    const detail::Status& status() const noexcept { return controller_->exchange.status.current(); }

    const detail::Plan& plan() const noexcept { return controller_->exchange.plan.current(); }

    void update() noexcept {
        controller_->exchange.status.update();  // first, since it tells of the plan
        controller_->exchange.plan.update();
    }

    void restart() noexcept {
        progress_.restarted_at = detail::now_s();
        latched_ = {};
        controller_->exchange.progress.publish(progress_);
        controller_->exchange.error.update();
    }

    /// Returns the time, which is later if the tick has waited.
    double observe(const Value& observation, double now) noexcept {
        progress_.observed_at = now;
        if (layout_->bytes() <= cheap_copy_bytes || now >= status().copy_from) copy(observation);
        if (!controller_->options.wait_s) return now;
        controller_->exchange.progress.publish(progress_);
        connection_->wake();
        const double until = latched_.error ? now : now + *controller_->options.wait_s;
        while (status().answered_at < own_from_) {
            const double left_s = std::min(until, status().connected_until) - detail::now_s();
            if (left_s <= 0) break;
            controller_->exchange.answers.wait(left_s);
            update();
        }
        return detail::now_s();
    }

    /// With `wait_s`, an earlier observation of the same step gives it no action.
    bool starves(double now) const noexcept {
        const std::int64_t number = progress_.next_tick,
                           step = controller_->cadence.step_of(number);
        const bool is_replaced = plan().observed_at < own_from_ && plan().chunk.step == step;
        return latched_.error || !progress_.can_play(plan()) || number >= plan().end_tick ||
               now > plan().expires_at || is_replaced;
    }

    void play(Tick& tick, double now) noexcept {
        const detail::Cadence& cadence = controller_->cadence;
        tick.action = plan().action(progress_.next_tick);
        tick.age_s = now - plan().observed_at;
        tick.chunk = &plan().chunk;
        if (controller_->options.wait_s) {
            counters_.late += plan().observed_at < own_from_;
            return;
        }
        const double steps_left = cadence.steps_in(plan().end_tick - progress_.next_tick);
        counters_.late += steps_left < static_cast<double>(cadence.prefetch);
        if (!tick.error && now > paced_at_ + pace_window_s && is_too_fast(now))
            tick.error = &too_fast_;
    }

    /// The loop counts steps, so a robot that ticks too often moves too fast.
    bool is_too_fast(double now) noexcept {
        const std::int64_t played = counters_.ticks - counters_.starved;
        const auto ticks = static_cast<double>(played - std::exchange(paced_ticks_, played));
        const double seconds = now - std::exchange(paced_at_, now);
        return ticks >= 30 && ticks >= 1.5 * rate() * seconds;  // fewer may be a burst
    }

    void fall_back(Tick& tick, const Error* mismatch, double now) noexcept {
        const ControlOptions& options = controller_->options;
        ++counters_.starved;
        tick.action = {options.fallback.data(), options.fallback.size()};
        const double reserve_s = controller_->cadence.seconds(controller_->cadence.prefetch + 1);
        if (!options.wait_s && now - ticked_at_ > reserve_s) stalled_at_ = now;

        const detail::Stall stall = explain(status(), mismatch, now);
        const bool is_same_outage = status().evidence.well_at <= latched_at_;
        if (latched_.error ? is_same_outage && stall.certainty() > latched_.certainty()
                           : options.latch && stall.reason != "starting") {
            if (!latched_.error) latched_at_ = now;
            controller_->exchange.latched_status.update();
            latched_ = explain(controller_->exchange.latched_status.current(), mismatch, now);
        }
        tick.reason = latched_.error ? latched_.reason : stall.reason;
        if (latched_.error || !tick.error)
            tick.error = latched_.error ? latched_.error : stall.error;
    }

    detail::Stall explain(const detail::Status& known, const Error* mismatch,
                          double now) const noexcept {
        if (known.failure) return detail::Stall::of(*known.failure);
        if (now >= known.connected_until) return detail::Stall::of(stalls_->disconnected);
        if (mismatch) return detail::Stall::of(*mismatch);
        detail::Stall excuse;
        if (plan().observed_at < stalled_at_) excuse = {"stalled", &stalls_->stalled};
        if (!progress_.can_play(plan())) excuse = {"starting", &stalls_->starting};
        return known.evidence.explain(now, progress_.restarted_at, excuse, *stalls_);
    }

    void copy(const Value& observation) noexcept {
        detail::Observation& slot = controller_->exchange.observation.draft();
        const std::int64_t step = controller_->cadence.step_of(progress_.next_tick);
        slot.moment = {progress_.episode, step, progress_.observed_at};
        detail::Layout::copy(observation, slot.value);
        controller_->exchange.observation.publish();
    }

    const Error* take_error(bool connected) noexcept {
        if (status().failure) return &*status().failure;
        if (!connected) return &stalls_->disconnected;
        auto& error = controller_->exchange.error;
        return error.update() ? &*error.current() : nullptr;
    }

    std::shared_ptr<detail::Connection> connection_;
    std::unique_ptr<detail::Controller> controller_;
    detail::Progress progress_;
    Counters counters_;
    // These two are on the heap, so that a latch's error survives a move of the loop.
    std::unique_ptr<const detail::Layout> layout_;
    std::unique_ptr<const detail::Stalls> stalls_ = std::make_unique<detail::Stalls>();
    detail::Stall latched_;
    double latched_at_ = -detail::never;
    double own_from_ = -detail::never;  // with `wait_s`, when this step's observation was made
    double ticked_at_ = -detail::never;
    double stalled_at_ = -detail::never;
    double paced_at_ = -detail::never;
    std::int64_t paced_ticks_ = 0;  // that had been played by then
    Error too_fast_{"bad_input",
                    "the loop ticks more often than its rate, so the robot moves too fast: give "
                    "servo_rate, speed, or in a simulation wait_s"};
};

}  // namespace tempoact
