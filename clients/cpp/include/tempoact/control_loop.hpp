// A control loop: each tick hands in an observation and gets an action, without ever waiting.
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
        const double now = detail::now_s();
        const detail::Cadence& cadence = controller_->cadence;
        detail::Exchange& exchange = controller_->exchange;
        exchange.status.update();
        exchange.plan.update();

        const std::int64_t number = progress_.next_tick;
        Tick tick = play(exchange.plan.current(), number, now);
        tick.step = cadence.step_of(number);
        tick.connected = now < status().connected_until;
        const bool stands = tick.starved && cadence.waits;
        const Error* mismatch = layout_.check(observation);
        if (!mismatch && (stands || number == cadence.first_tick_of(tick.step))) {
            progress_.observed_at = now;
            if (layout_.bytes() <= cheap_copy_bytes || now >= status().copy_from) copy(observation);
        }
        progress_.next_tick += !stands;
        exchange.progress.publish(progress_);
        tick.error = mismatch ? mismatch : take_error(tick.connected);
        return tick;
    }

    /// Waits for a chunk made from this observation, so that the next tick is not starved.
    void prime(const Value& observation) {
        if (const Error* mismatch = layout_.check(observation)) throw *mismatch;
        detail::Exchange& exchange = controller_->exchange;
        std::string asked;
        connection_->wait(connection_->deadline(), [&] {
            controller_->check_open();
            if (asked != controller_->session()) {  // at first, and after reopening
                asked = controller_->session();
                controller_->prime(progress_.observed_at = detail::now_s());
                copy(observation);
                exchange.progress.publish(progress_);
                exchange.error.update();
            }
            exchange.status.update();
            if (exchange.error.update()) throw *exchange.error.current();
            return controller_->is_primed();
        });
    }

    /// Starts a new episode at step 0. No action of an earlier one comes after this.
    void reset() noexcept {
        progress_ = {progress_.episode + 1, 0};
        controller_->exchange.progress.publish(progress_);
        controller_->exchange.error.update();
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

    ControlLoop(std::shared_ptr<detail::Connection> connection, const Value& example,
                const ControlOptions& options)
        : connection_(std::move(connection)), layout_(example) {
        if (example.is<Map>() && example.as<Map>().count("control")) {
            throw Error("bad_input", "the key 'control' is reserved for the step and the delay");
        }
        const detail::Payload packed(example);
        connection_->call([&] { packed.check_size(connection_->dialler.limits->max_message_bytes); });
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

    Tick play(const detail::Plan& plan, std::int64_t number, double now) noexcept {
        const detail::Cadence& cadence = controller_->cadence;
        const std::vector<double>& fallback = controller_->options.fallback;
        Tick tick;
        tick.starved = plan.chunk.episode != progress_.episode || number >= plan.end_tick ||
                       now > plan.expires_at;
        ++counters_.ticks;
        if (tick.starved) {
            ++counters_.starved;
            tick.action = {fallback.data(), fallback.size()};
            return tick;
        }
        const double steps_left = cadence.steps_in(plan.end_tick - number);
        counters_.late += steps_left < static_cast<double>(cadence.prefetch);
        tick.action = plan.action(number);
        tick.age_s = now - plan.observed_at;
        tick.chunk = &plan.chunk;
        return tick;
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
        if (!connected) return &disconnected_;
        auto& error = controller_->exchange.error;
        return error.update() ? &*error.current() : nullptr;
    }

    std::shared_ptr<detail::Connection> connection_;
    std::unique_ptr<detail::Controller> controller_;
    detail::Layout layout_;
    detail::Progress progress_;
    Counters counters_;
    Error disconnected_{"disconnected", "the server does not answer"};
};

}  // namespace tempoact
