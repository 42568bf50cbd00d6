// The options of a client and of its sessions. docs/reference/cpp.md explains each.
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

/// Some of an action's columns: "linear", "angle", "rotation_vector", "quaternion" or "discrete".
struct Columns {
    std::string kind;
    std::size_t count = 0;  ///< 0 is all, if there are no other kinds

    bool operator==(const Columns& other) const {
        return kind == other.kind && count == other.count;
    }
};

/// Each has one number for all columns, or one for each.
struct Bounds {
    std::vector<double> low;
    std::vector<double> high;
};

struct ControlOptions : OpenOptions {
    std::vector<Columns> actions;
    Bounds bounds;
    double speed = 1;
    std::optional<double> wait_s;
    bool latch = false;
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
