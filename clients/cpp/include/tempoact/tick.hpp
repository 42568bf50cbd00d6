// What a control loop gives its robot.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "tempoact/error.hpp"

namespace tempoact {

/// A view of one action's numbers, flattened.
class Action {
public:
    Action() = default;
    Action(const double* data, std::size_t size) noexcept : data_(data), size_(size) {}

    double operator[](std::size_t index) const noexcept { return data_[index]; }
    std::size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }
    const double* begin() const noexcept { return data_; }
    const double* end() const noexcept { return data_ + size_; }

private:
    const double* data_ = nullptr;
    std::size_t size_ = 0;
};

/// The chunk that an action comes from.
struct ChunkInfo {
    std::int64_t index = 0;  ///< counts the loop's chunks, over all its episodes and sessions
    std::int64_t episode = -1;
    std::int64_t step = 0;  ///< of the observation that it was made from
    std::string version;    ///< of the model
    std::string reset;      ///< as in Chunk
    // Together, these make up the time from the observation to the chunk's arrival.
    double upload_s = 0;
    double queue_s = 0;
    double compute_s = 0;
    double return_s = 0;
};

/// What it points to stays valid until the loop's next `tick` or `prime`.
struct Tick {
    Action action;  ///< the fallback, if starved
    bool starved = true;
    bool connected = false;
    std::int64_t step = 0;  ///< of the policy, in this episode
    /// Of the observation that the action was made from.
    double age_s = std::numeric_limits<double>::infinity();
    const ChunkInfo* chunk = nullptr;
    /// Why it starved, or what was wrong with a recent observation or chunk.
    const Error* error = nullptr;
    std::string_view reason;  ///< empty unless starved
};

/// Totals over all episodes.
struct Counters {
    std::int64_t ticks = 0;
    std::int64_t late = 0;     ///< ticks that drew on the prefetched actions
    std::int64_t starved = 0;  ///< ticks that got the fallback
    std::int64_t skipped = 0;  ///< actions whose steps had passed when they arrived
    std::int64_t chunks = 0;
    std::int64_t state_losses = 0;  ///< recoveries that took the model's state back in time
    std::int64_t stale = 0;         ///< observations that took too long on their way to be run
};

}  // namespace tempoact
