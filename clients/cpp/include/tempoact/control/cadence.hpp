// The numbers that follow from a control loop's options, once the model is known.
#pragma once

#include <cmath>

#include "tempoact/detail/opening.hpp"

namespace tempoact::detail {

inline Spec control_spec(const ControlOptions& options) {
    require(is_positive(options.servo_rate), "servo_rate", "a positive number of ticks a second");
    require(options.horizon.value_or(1) >= 1, "horizon", "a number of actions, 1 or more");
    require(is_positive(options.weight), "weight", "a positive number");
    require(options.prefetch.value_or(0) >= 0, "prefetch", "a number of actions, 0 or more");
    require(is_positive(options.max_age_s), "max_age_s", "a positive number of seconds");
    require(1e-6 <= options.speed && options.speed <= 1e3, "speed", "from 0.000001 to 1000");
    require(is_positive(options.wait_s) && options.wait_s.value_or(0) <= 3600, "wait_s",
            "a positive number of seconds, at most 3600");
    Spec spec = make_spec(options, Priority::high);
    spec.fields.erase("rate");  // which only says what the model's must be
    const Map control{{"horizon", options.horizon},
                      {"weight", options.weight},
                      {"waits", options.when_starved == WhenStarved::wait},
                      {"speed", options.speed}};
    spec.fields.insert({{"control", control}, {"reopen", options.reopen}});
    return spec;
}

/// A step is one row of a chunk. A tick is the same, unless the servo is faster.
struct Cadence {
    Cadence(const ControlOptions& options, const Assignment& assigned)
        : rate(assigned.rate),
          tick_rate(options.servo_rate.value_or(rate)),
          horizon(options.horizon.value_or(assigned.chunk_items)),
          prefetch(options.prefetch.value_or((horizon + 3) / 4)),
          max_age_s(options.max_age_s.value_or(1.5 * seconds(assigned.chunk_items) +
                                               options.wait_s.value_or(0))),
          allowed_s(options.wait_s.value_or(std::min(seconds(horizon), max_age_s) / 2)),
          waits(options.when_starved == WhenStarved::wait) {
        const double models = rate / options.speed;
        require(std::abs(options.rate.value_or(models) - models) <= 1e-6 * models, "rate",
                "the model's, " + std::to_string(models) + ", as another would change how fast " +
                    "the robot moves: give servo_rate to tick more often, or speed to move " +
                    "faster or slower on purpose");
        require(horizon > 1 || options.wait_s, "wait_s",
                "given for chunks of one action, whose step has otherwise passed when it arrives");
        require(rate <= tick_rate && tick_rate <= 1000 * rate, "servo_rate",
                "1 to 1000 times the policy's rate of " + std::to_string(rate));
        require(horizon <= assigned.chunk_items, "horizon",
                "at most a chunk's " + std::to_string(assigned.chunk_items) + " rows");
    }

    double seconds(std::int64_t steps) const noexcept { return static_cast<double>(steps) / rate; }

    double steps_in(std::int64_t ticks) const noexcept {
        return static_cast<double>(ticks) * (rate / tick_rate);
    }

    std::int64_t step_of(std::int64_t tick) const noexcept {
        return static_cast<std::int64_t>(steps_in(tick) + rounding);
    }

    std::int64_t first_tick_of(std::int64_t step) const noexcept {
        const double ticks = (static_cast<double>(step) - rounding) / steps_in(1);
        return static_cast<std::int64_t>(std::ceil(ticks));
    }

    static constexpr double rounding = 1e-6;  // so that a tick that falls on a step belongs to it

    double rate;
    double tick_rate;
    std::int64_t horizon;
    std::int64_t prefetch;
    double max_age_s;
    double allowed_s;  // the longest delay from an observation to its chunk that starves no tick
    bool waits;
};

}  // namespace tempoact::detail
