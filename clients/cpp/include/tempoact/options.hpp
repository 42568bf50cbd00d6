// The options of a client and of its sessions. docs/cpp.md explains each.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tempoact/value.hpp"

namespace tempoact {

struct ClientOptions {
    std::string key;        ///< the path of a key file
    bool insecure = false;  ///< allow plain text to another host
    double timeout_s = 30;  ///< of every call that waits
};

enum class Priority { high, normal, bulk };
enum class Delivery { latest, lossless };
enum class WhenStarved { advance, wait };

/// What sessions and control loops have in common.
struct OpenOptions {
    Value init;
    std::optional<std::string> model;  ///< the name of a pool
    std::string label;
    std::int64_t seed = 0;
    std::optional<double> rate;
    std::optional<Priority> priority;  ///< normal for a session, and high for a control loop
};

struct SessionOptions : OpenOptions {
    Delivery delivery = Delivery::latest;
};

struct ControlOptions : OpenOptions {
    std::optional<double> servo_rate;
    std::optional<std::int64_t> horizon;
    double weight = 1;
    WhenStarved when_starved = WhenStarved::advance;
    std::optional<std::int64_t> prefetch;
    std::vector<double> fallback;
    std::optional<double> max_age_s;
    std::string action_key = "actions";
    std::vector<std::string> allow_nonfinite;
    bool reopen = false;
};

}  // namespace tempoact
