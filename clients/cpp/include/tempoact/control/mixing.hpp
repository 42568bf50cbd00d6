// The action that lies a share of the way from one to another, for each kind of column.
#pragma once

#include <array>

#include "tempoact/control/guard.hpp"

namespace tempoact::detail {

inline constexpr double pi = 3.14159265358979323846;
inline constexpr double half_turn = pi + 1e-6;  // a float rounds pi up
// A policy may stray beyond one turn, but not this far.
inline constexpr double most_radians = 6 * pi;

using Quaternion = std::array<double, 4>;

inline double sinc(double x) { return x == 0 ? 1 : std::sin(x) / x; }

inline double length_of(const double* first, std::size_t size) {
    return std::sqrt(std::inner_product(first, first + size, first, 0.0));
}

inline Quaternion weighted_sum(double a, const Quaternion& x, double b, const Quaternion& y) {
    return {a * x[0] + b * y[0], a * x[1] + b * y[1], a * x[2] + b * y[2], a * x[3] + b * y[3]};
}

inline Quaternion unit(const Quaternion& x) {
    return weighted_sum(1 / length_of(x.data(), 4), x, 0, x);
}

/// Rounding must not carry it past either end, which may lie on a bound.
inline double mix_linear(double start, double end, double share) {
    return std::clamp(start + share * (end - start), std::min(start, end), std::max(start, end));
}

/// Degrees would be mixed into nonsense: half way from 179 to -179 lies 3.14.
inline void check_radians(double size, const char* what) {
    if (size <= most_radians) return;
    throw Error("model_error", "the model's actions have " + std::string(what) + " " +
                                   std::to_string(size) + ", which cannot be radians: " +
                                   "convert degrees, or declare the column \"linear\"");
}

/// Across the seam, it stays within the policy's own turn: from -pi, say, or from 0.
inline double mix_angles(double start, double end, double share) {
    check_radians(std::abs(end - start), "an angle that jumps by");
    if (std::abs(end - start) <= half_turn || share == 0) return mix_linear(start, end, share);
    const double turned = start + share * std::remainder(end - start, 2 * pi);
    const double middle = pi * std::nearbyint((start + end) / (2 * pi));
    return middle + std::remainder(turned - middle, 2 * pi);
}

/// At an even pace. It does not matter whether the real part comes first or last.
inline Quaternion mix_quaternions(Quaternion start, Quaternion end, double share) {
    start = unit(start);
    const bool is_opposed = std::inner_product(start.begin(), start.end(), end.begin(), 0.0) < 0;
    end = unit(weighted_sum(is_opposed ? -1 : 1, end, 0, end));  // the same rotation
    const double arc = 2 * std::atan2(length_of(weighted_sum(1, end, -1, start).data(), 4),
                                      length_of(weighted_sum(1, end, 1, start).data(), 4));
    return unit(
        weighted_sum((1 - share) * sinc((1 - share) * arc), start, share * sinc(share * arc), end));
}

inline Quaternion as_quaternion(const double* vector) {
    check_radians(length_of(vector, 3), "a rotation vector of length");
    const double half = length_of(vector, 3) / 2, scale = sinc(half) / 2;
    return {std::cos(half), scale * vector[0], scale * vector[1], scale * vector[2]};
}

/// It is longer than half a turn only if one of the policy's own is.
inline void mix_rotation_vectors(double* start, const double* end, double share) {
    if (share == 0) return;
    Quaternion between = mix_quaternions(as_quaternion(start), as_quaternion(end), share);
    const bool is_short = std::max(length_of(start, 3), length_of(end, 3)) <= half_turn;
    if (is_short && between[0] < 0) between = weighted_sum(-1, between, 0, between);
    const double sine = length_of(&between[1], 3);
    const double scale = 2 * std::atan2(sine, between[0]) / std::max(sine, 1e-300);
    for (std::size_t axis = 0; axis < 3; ++axis) start[axis] = scale * between[axis + 1];
}

/// Moves `action` towards `next`. Discrete columns stay.
inline void mix(const std::vector<Span>& spans, double* action, const double* next, double share) {
    for (const auto& [kind, first, size] : spans) {
        double* start = action + first;
        const double* end = next + first;
        if (kind == "quaternion") {
            const Quaternion between = mix_quaternions({start[0], start[1], start[2], start[3]},
                                                       {end[0], end[1], end[2], end[3]}, share);
            std::copy(between.begin(), between.end(), start);
        } else if (kind == "rotation_vector") {
            mix_rotation_vectors(start, end, share);
        } else if (kind != "discrete") {
            const auto between = kind == "angle" ? mix_angles : mix_linear;
            for (std::size_t at = 0; at < size; ++at)
                start[at] = between(start[at], end[at], share);
        }
    }
}

}  // namespace tempoact::detail
