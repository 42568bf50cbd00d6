// A control loop's half on the I/O thread: it keeps a session, feeds it, and tells the ticks.
#pragma once

#include "tempoact/control/feed.hpp"
#include "tempoact/control/reopener.hpp"

namespace tempoact::detail {

/// The ticks may use its public members at any time. All else needs the connection's lock.
class Controller : public Task {
public:
    Controller(Dialler& dialler, std::shared_ptr<Remote> remote, const Spec& spec,
               const Value& example, const ControlOptions& given)
        : options(given),
          cadence(options, *remote->assigned),
          exchange(example),
          dialler_(dialler),
          remote_(std::move(remote)),
          feed_(options, cadence, exchange, dialler, *remote_->assigned),
          reopener_(dialler, spec) {
        if (options.speed != 1 && dialler.limits->revision < robots_revision) {
            throw Error("unsupported_version", "the server is too old to take a speed");
        }
        feed_.attach(*remote_, "");
    }

    const ControlOptions options;
    const Cadence cadence;
    Exchange exchange;

    const std::string& session() const { return remote_->id; }
    void prime(double at) { feed_.prime(at); }
    const std::optional<Error>& misfit() const { return feed_.misfit; }
    bool is_primed() const { return feed_.is_primed(); }

    void check_open() const {
        if (!options.reopen || is_final(remote_->ended)) remote_->check_open();
    }

    void close() {
        reopener_.cancel();
        remote_->close();
        remote_->end({"closed", Error("closed", "the loop is closed")});
        publish_status(never);
    }

    double poll(double now) override {
        if (auto opened = options.reopen ? reopener_.poll(*remote_, now) : nullptr) {
            std::exchange(remote_, std::move(opened))->close();
            feed_.attach(*remote_, "reopen");
        }
        const double send_at = feed_.poll(now);
        publish_status(send_at);
        if (options.wait_s) return std::min(now + longest_sleep_s, feed_.withdraw_at());
        return std::min(now + longest_sleep_s, send_at > now ? send_at : after_next_tick(now));
    }

private:
    static constexpr double longest_sleep_s = 0.02;
    static constexpr double tick_jitter_s = 0.0005;

    void publish_status(double send_at) {
        Status& status = exchange.status.draft();
        status.session = remote_->id;
        status.worker = remote_->assigned->worker;
        status.connected_until = remote_->is_attached ? dialler_.heard_at + link_down_s : -never;
        status.copy_from = options.wait_s ? -never : send_at - cadence.seconds(1);
        status.failure = reopener_.failure ? reopener_.failure : feed_.misfit;
        if (feed_.misfit) status.connected_until = -never;
        if (!status.failure && remote_->ended) status.failure = remote_->ended->error;
        status.counters = feed_.counters;
        status.evidence = feed_.evidence();
        status.answered_at = feed_.answered_at;
        if (options.latch) exchange.latched_status.publish(status);
        exchange.status.publish();
        const bool is_news = std::exchange(rung_for_, feed_.answered_at) != feed_.answered_at;
        if (options.wait_s && (is_news || !remote_->is_attached)) exchange.answers.ring();
    }

    /// Just after the next observation is due, and less often the longer it stays away.
    double after_next_tick(double now) const {
        const double due_at = exchange.progress.current().observed_at + cadence.seconds(1);
        return tick_jitter_s + (due_at > now ? due_at : now + (now - due_at) / 4);
    }

    Dialler& dialler_;
    std::shared_ptr<Remote> remote_;
    Feed feed_;
    Reopener reopener_;
    double rung_for_ = -never;
};

}  // namespace tempoact::detail
