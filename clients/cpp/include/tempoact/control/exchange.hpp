// All that a control loop's thread and the client's I/O thread share without a lock.
#pragma once

#include "tempoact/control/latest.hpp"
#include "tempoact/control/layout.hpp"
#include "tempoact/control/plan.hpp"
#include "tempoact/control/stalls.hpp"
#include "tempoact/detail/bell.hpp"

namespace tempoact::detail {

/// When an observation was made.
struct Moment {
    std::int64_t episode = 0;
    std::int64_t step = 0;
    double at = -never;
};

struct Observation {
    Moment moment;
    Value value;
};

struct Progress {
    std::int64_t episode = 0;
    std::int64_t next_tick = 0;
    double observed_at = -never;   // when a tick last had an observation, copied or not
    double restarted_at = -never;  // by `reset` or `clear`
    double cleared_at = -never;    // when its latch was last opened

    bool can_play(const Plan& plan) const noexcept {
        return plan.chunk.episode == episode && plan.observed_at >= restarted_at;
    }
};

struct Status {
    std::string session;
    std::string worker;
    double connected_until = -never;
    double copy_from = -never;     // no send could draw on an earlier observation
    std::optional<Error> failure;  // which lasts, unlike those in Exchange::error
    Counters counters;             // but for those of ticks
    Evidence evidence;
    double answered_at = -never;  // of the newest observation that got a chunk or an error
};

struct Exchange {
    explicit Exchange(const Value& example) : observation({{}, example}) {
        for (Observation& slot : observation.slots()) Layout::reserve(slot.value);
    }

    // From the ticks. The observation is published first, and read last.
    Latest<Observation> observation;
    Latest<Progress> progress;
    // And back.
    Latest<Plan> plan;
    Latest<Status> status;
    Latest<Status> latched_status;  // the same, but ticks keep one for as long as a latch needs it
    Latest<std::optional<Error>> error;
    Bell answers;  // for a tick that waits
};

}  // namespace tempoact::detail
