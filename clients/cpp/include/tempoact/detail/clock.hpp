// Times are seconds on the steady clock.
#pragma once

#include <chrono>
#include <limits>

namespace tempoact::detail {

inline constexpr double never = std::numeric_limits<double>::infinity();

inline double now_s() noexcept {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace tempoact::detail
