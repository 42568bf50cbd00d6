// When a control loop should send, from what its recent observations and chunks took.
#pragma once

#include <algorithm>
#include <deque>

#include "tempoact/control/cadence.hpp"

namespace tempoact::detail {

/// The upper quartile of the last eight samples.
class Estimate {
public:
    explicit Estimate(double first_s) { add(first_s); }

    double seconds() const { return seconds_; }

    void add(double sample_s) {
        samples_.push_back(sample_s);
        if (samples_.size() > 8) samples_.erase(samples_.begin());
        std::vector<double> sorted = samples_;
        std::sort(sorted.begin(), sorted.end());
        seconds_ = sorted[sorted.size() * 3 / 4];
    }

private:
    std::vector<double> samples_;
    double seconds_ = 0;
};

class Pacing {
public:
    Pacing(const ControlOptions& options, const Cadence& cadence)
        : delay(cadence.seconds(1)),
          cadence_(cadence),
          horizon_s_(cadence.seconds(cadence.horizon)),
          wait_s_(options.wait_s),
          has_max_age_(options.max_age_s.has_value()) {}

    Estimate upload{0};   // from the start of a send until the worker has confirmed it
    Estimate service{0};  // from the start of a step until its chunk is here
    Estimate delay;       // from an observation to its chunk

    double delay_s() const { return std::min(delay.seconds(), horizon_s_); }

    /// With less than this left of the plan, the server could want an observation. It brings a
    /// deadline forward by a quarter of a horizon at most.
    double send_below_s() const {
        if (!cadence_.prefetch) return 0;
        const double lead_s = std::max(horizon_s_ / 4, upload.seconds());
        return cadence_.seconds(cadence_.prefetch + 1) + lead_s + service.seconds();
    }

    /// A robot that waits has not moved during a delay that is usual for it.
    double max_age_s() const {
        return cadence_.max_age_s + (cadence_.waits && !has_max_age_ ? delay.seconds() : 0);
    }

    /// The age at which an observation can give no action that would be played.
    double stale_s() const {
        if (wait_s_) return *wait_s_;
        if (has_max_age_) return cadence_.max_age_s;
        return cadence_.waits ? cadence_.max_age_s + upload.seconds() : horizon_s_;
    }

    /// The least time since the last send. Replacements take at most half of a link, and grow
    /// rarer as answers get slower, so that a busy server does not get more for being late. But
    /// each step by which its observation is behind costs a waiting robot a row.
    double gap_s(bool replaces, bool has_moved) const {
        if (!replaces) return least_gap_s;
        double gap_s = delay_s() / 4;
        if (cadence_.waits && has_moved) gap_s = std::min(gap_s, horizon_s_ / 20);
        return std::max({least_gap_s, gap_s, std::min(2 * upload.seconds(), horizon_s_)});
    }

private:
    static constexpr double least_gap_s = 0.002;

    Cadence cadence_;
    double horizon_s_;
    std::optional<double> wait_s_;
    bool has_max_age_;
};

}  // namespace tempoact::detail
