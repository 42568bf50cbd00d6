// From a chunk to a plan, which has one action ready for each tick.
#pragma once

#include "tempoact/control/cadence.hpp"
#include "tempoact/control/finite.hpp"
#include "tempoact/tick.hpp"

namespace tempoact::detail {

/// The newest chunk, with an action for each tick from `first_tick` up to `end_tick`.
struct Plan {
    Action action(std::int64_t tick) const noexcept {
        return {&numbers[static_cast<std::size_t>(tick - first_tick) * width], width};
    }

    ChunkInfo chunk;
    std::int64_t first_tick = 0;
    std::int64_t end_tick = 0;
    double observed_at = -never;
    double expires_at = -never;
    std::size_t width = 0;
    std::vector<double> numbers;
};

class Planner {
public:
    Planner(const ControlOptions& options, const Cadence& cadence)
        : key_(options.action_key), cadence_(cadence), width_(options.fallback.size()) {}

    /// Throws if the chunk has no usable actions. `step` is that of its first row.
    Plan make(const Value& data, std::int64_t step) {
        const Array& array = select(data);
        const std::size_t width = array.size() / array.shape()[0];
        const auto rows = std::min(cadence_.horizon, static_cast<std::int64_t>(array.shape()[0]));
        // The robot indexes an action without looking at its size.
        if (width_ && width != width_) {
            throw failure("has actions of " + std::to_string(width) + " numbers, but the " +
                          "fallback or the earlier ones have " + std::to_string(width_));
        }
        const std::vector<double> numbers = to_doubles(array, static_cast<std::size_t>(rows) * width);
        if (!are_finite(numbers.data(), numbers.size())) throw failure("has a NaN or infinite value");

        Plan plan;
        plan.width = width_ = width;
        plan.first_tick = cadence_.first_tick_of(step);
        plan.end_tick = cadence_.first_tick_of(step + rows);
        const bool is_discrete = array.dtype()[1] != 'f';
        for (std::int64_t tick = plan.first_tick; tick < plan.end_tick; ++tick) {
            const std::int64_t row = std::clamp<std::int64_t>(cadence_.step_of(tick) - step, 0, rows - 1);
            const double share = cadence_.steps_in(tick) - static_cast<double>(step + row);
            const bool holds = is_discrete || row + 1 == rows || share < Cadence::rounding;
            const double* from = &numbers[static_cast<std::size_t>(row) * width];
            for (const double* each = from; each < from + width; ++each) {
                plan.numbers.push_back(holds ? *each : *each + share * (each[width] - *each));
            }
        }
        return plan;
    }

private:
    Error failure(const std::string& fault) const {
        return {"model_error", "the model's '" + key_ + "' " + fault};
    }

    const Array& select(const Value& data) const {
        if (!data.is<Map>() || !data.as<Map>().count(key_) || !data[key_].is<Array>()) {
            throw Error("model_error", "action_key is '" + key_ + "', but no array has that name");
        }
        const Array& array = data[key_].as<Array>();
        if (array.shape().empty() || !array.size()) throw failure("has no actions");
        return array;
    }

    std::vector<double> to_doubles(const Array& array, std::size_t count) const {
        std::vector<double> numbers;
        const auto take = [&](auto type) {
            using T = decltype(type);
            if (array.holds<T>()) numbers.assign(array.data<T>(), array.data<T>() + count);
        };
        const auto take_any = [&](auto... types) { (take(types), ...); };
        take_any(float{}, double{}, bool{}, std::int8_t{}, std::int16_t{}, std::int32_t{},
                 std::int64_t{}, std::uint8_t{}, std::uint16_t{}, std::uint32_t{}, std::uint64_t{});
        if (numbers.empty()) throw failure("is " + array.describe() + ", which C++ has no type for");
        return numbers;
    }

    std::string key_;
    Cadence cadence_;
    std::size_t width_;  // 0 until it is known
};

}  // namespace tempoact::detail
