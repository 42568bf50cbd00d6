// From a chunk to a plan, which has one action ready for each tick.
#pragma once

#include "tempoact/control/cadence.hpp"
#include "tempoact/control/mixing.hpp"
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

/// A loop has one, so that its actions keep their shape through episodes and sessions.
class Planner {
public:
    Planner(const ControlOptions& options, const Cadence& cadence, const Assignment& assigned)
        : key_(options.action_key),
          chunk_items_(static_cast<std::size_t>(assigned.chunk_items)),
          cadence_(cadence),
          guard_(options, declared_by(assigned)) {
        require(
            !mixes() || !guard_.columns.empty(), "actions",
            "given for servo_rate, which must know what the columns are: such as {{\"linear\"}}, "
            "or {{\"linear\", 3}, {\"quaternion\", 4}}. The model may declare them too");
    }

    /// Throws if the robot may not play the chunk. `step` is that of its first row.
    Plan make(const Value& data, std::int64_t step) {
        const Array& array = select(data);
        const auto rows = std::min(cadence_.horizon, static_cast<std::int64_t>(array.shape()[0]));
        Plan plan;
        plan.width = array.size() / array.shape()[0];
        plan.first_tick = cadence_.first_tick_of(step);
        plan.end_tick = cadence_.first_tick_of(step + rows);
        plan.numbers = to_doubles(array, static_cast<std::size_t>(rows) * plan.width);
        guard_.check(array, plan.numbers);
        if (mixes()) {
            interpolate(plan, step, rows, /*is_whole=*/array.dtype()[1] != 'f');
            guard_.check(array, plan.numbers);  // the short way round may lead out of bounds
        }
        return plan;
    }

private:
    bool mixes() const { return cadence_.tick_rate != cadence_.rate; }

    std::vector<Columns> declared_by(const Assignment& assigned) const {
        auto found = assigned.actions.find(key_);
        if (found == assigned.actions.end()) found = assigned.actions.find("");
        return found == assigned.actions.end() ? std::vector<Columns>() : found->second;
    }

    /// From a row for each step to one for each tick. The last step's ticks hold.
    void interpolate(Plan& plan, std::int64_t step, std::int64_t rows, bool is_whole) const {
        const std::vector<double> by_step = std::exchange(plan.numbers, {});
        const std::vector<Span> spans = spans_of(guard_.columns, plan.width);
        for (std::int64_t tick = plan.first_tick; tick < plan.end_tick; ++tick) {
            const std::int64_t row =
                std::clamp<std::int64_t>(cadence_.step_of(tick) - step, 0, rows - 1);
            const double share = cadence_.steps_in(tick) - static_cast<double>(step + row);
            const bool holds = row + 1 == rows || share < Cadence::rounding;
            const double* from = &by_step[static_cast<std::size_t>(row) * plan.width];
            const auto action = plan.numbers.insert(plan.numbers.end(), from, from + plan.width);
            if (!is_whole)
                mix(spans, &*action, holds ? from : from + plan.width, holds ? 0 : share);
        }
    }

    const Array& select(const Value& data) const {
        if (!data.is<Map>() || !data.as<Map>().count(key_) || !data[key_].is<Array>()) {
            throw Error("model_error", "action_key is '" + key_ + "', but no array has that name");
        }
        const Array& array = data[key_].as<Array>();
        if (array.shape().empty() || !array.size()) throw guard_.failure("has no actions");
        // The numbers of a lone action must not pass for the steps of a chunk.
        if (array.shape().size() == 1 && array.size() != chunk_items_) {
            const std::string count = std::to_string(array.size());
            const std::string fault = "has the shape [" + count + "], but chunk_items is " +
                                      std::to_string(chunk_items_) + ": return [1, " + count +
                                      "] for one action, or [" + count + ", 1]";
            throw ShapeError("model_error", guard_.failure(fault).what());
        }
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
        if (numbers.empty()) {
            throw guard_.failure("is " + array.describe() + ", which C++ has no type for");
        }
        return numbers;
    }

    std::string key_;
    std::size_t chunk_items_;
    Cadence cadence_;
    Guard guard_;
};

}  // namespace tempoact::detail
