// What the columns of an action are, and which actions a robot may have.
#pragma once

#include <numeric>

#include "tempoact/control/finite.hpp"
#include "tempoact/detail/opening.hpp"

namespace tempoact::detail {

/// The actions are of another robot, or of another model.
struct ShapeError : Error {
    using Error::Error;
};

/// A run of columns of one kind, or one rotation.
struct Span {
    std::string kind;
    std::size_t start;
    std::size_t size;
};

/// The columns of one rotation, or 1.
inline std::size_t group_of(const std::string& kind) {
    return kind == "quaternion" ? 4 : kind == "rotation_vector" ? 3 : 1;
}

/// 0 if they fit any.
inline std::size_t width_of(const std::vector<Columns>& columns) {
    std::size_t width = 0;
    for (const Columns& each : columns) width += each.count;
    return width;
}

inline std::vector<Span> spans_of(const std::vector<Columns>& columns, std::size_t width) {
    std::vector<Span> spans;
    std::size_t start = 0;
    for (const auto& [kind, count] : columns) {
        const std::size_t end = start + (count ? count : width);
        const std::size_t size = group_of(kind) > 1 ? group_of(kind) : end - start;
        for (; start < end; start += size) spans.push_back({kind, start, size});
    }
    return spans;
}

inline void check_columns(const std::vector<Columns>& columns) {
    for (const auto& [kind, count] : columns) {
        const std::size_t group = group_of(kind);
        require(group > 1 || kind == "linear" || kind == "angle" || kind == "discrete",
                "the kind '" + kind + "' in actions",
                "linear, angle, rotation_vector, quaternion or discrete");
        require((count || columns.size() == 1) && count <= 1 << 24 && count % group == 0,
                "the count of " + kind + " columns in actions",
                group > 1 ? "a multiple of " + std::to_string(group) : "a positive whole number");
    }
}

/// The loop's word counts, unless it would spoil what the model says is not linear.
inline std::vector<Columns> agree(std::vector<Columns> ours, const std::vector<Columns>& theirs) {
    check_columns(ours);
    check_columns(theirs);
    if (ours.empty() || theirs.empty()) return ours.empty() ? theirs : ours;
    const std::size_t width = width_of(ours) ? width_of(ours) : width_of(theirs);
    bool agrees = !width_of(theirs) || width_of(theirs) == width;
    for (const Span& its : spans_of(theirs, width ? width : 12)) {  // any one kind can fill 12
        for (const Span& own : spans_of(ours, width ? width : 12)) {
            const bool overlaps =
                own.start < its.start + its.size && its.start < own.start + own.size;
            const bool is_same =
                own.kind == its.kind && (own.kind == "angle" || own.start == its.start);
            agrees &= !overlaps || its.kind == "linear" || own.kind == "discrete" || is_same;
        }
    }
    if (!agrees) throw Error("bad_input", "actions is not what the model declares: leave it out");
    if (!ours[0].count) ours[0].count = width;
    check_columns(ours);
    return ours;
}

/// Passes the chunks that one robot may play. The first that it passes fixes their shape.
class Guard {
public:
    Guard(const ControlOptions& options, const std::vector<Columns>& models)
        : columns(agree(options.actions, models)),
          key_(options.action_key),
          bounds_(options.bounds) {
        const auto& [low, high] = bounds_;
        require(low.empty() == high.empty(), "bounds", "both low and high");
        expect_width(width_of(columns), "`actions`");
        expect_width(low.size() > 1 ? low.size() : 0, "`bounds`");
        expect_width(high.size() > 1 ? high.size() : 0, "`bounds`");
        expect_width(options.fallback.size(), "the fallback");
        for (std::size_t column = 0; column < std::max(low.size(), high.size()); ++column) {
            require(at(low, column) <= at(high, column), "bounds",
                    "numbers, with no low above its high");
        }
        const std::string fault = find_fault(options.fallback, width_, false);
        if (!fault.empty()) throw Error("bad_input", "the fallback " + fault);
    }

    const std::vector<Columns> columns;

    Error failure(const std::string& fault) const {
        return {"model_error", "the model's '" + key_ + "' " + fault};
    }

    /// `numbers` are whole rows of the array, or lie between its rows.
    void check(const Array& array, const std::vector<double>& numbers) {
        const Shape shape(array.shape().begin() + 1, array.shape().end());
        const std::size_t width = array.size() / array.shape()[0];
        check_shape(shape, width);
        const std::string fault = find_fault(numbers, width, array.holds<float>());
        if (!fault.empty()) throw failure(fault);
        shape_ = shape;
    }

private:
    static constexpr double unit_tolerance = 0.1;  // a network's quaternions are only roughly unit

    static double at(const std::vector<double>& bound, std::size_t column) {
        return bound[bound.size() > 1 ? column : 0];
    }

    void expect_width(std::size_t width, const std::string& source) {
        if (width && width_ && width != width_) {
            throw Error("bad_input", source + " has " + std::to_string(width) + " numbers, but " +
                                         source_ + " has " + std::to_string(width_));
        }
        if (width) std::tie(width_, source_) = std::pair(width, source);
    }

    /// The robot indexes an action without looking at its size.
    void check_shape(const Shape& shape, std::size_t width) const {
        const auto refuse = [&](const std::string& why) {
            const std::string fault =
                "has actions of " + std::to_string(width) + " numbers, " + why;
            throw ShapeError("model_error", failure(fault).what());
        };
        if (shape_ && shape != *shape_) refuse("and not the shape of the earlier ones");
        if (width_ && width != width_) refuse("but " + source_ + " has " + std::to_string(width_));
        if (columns.size() == 1 && width % group_of(columns[0].kind)) {
            refuse("which cannot all be of " + columns[0].kind + "s");
        }
    }

    /// A policy that clips floats to a bound has rounded that bound.
    std::string find_fault(const std::vector<double>& numbers, std::size_t width,
                           bool rounds) const {
        if (!are_finite(numbers.data(), numbers.size())) return "has a NaN or infinite value";
        for (std::size_t index = 0; index < numbers.size() && !bounds_.low.empty(); ++index) {
            const auto bound = [&](const std::vector<double>& side) {
                const double exact = at(side, index % width);
                const bool fits = std::abs(exact) <= std::numeric_limits<float>::max();
                return rounds && fits ? static_cast<float>(exact) : exact;
            };
            const double low = bound(bounds_.low), high = bound(bounds_.high);
            if (low <= numbers[index] && numbers[index] <= high) continue;
            return "has " + std::to_string(numbers[index]) + " in column " +
                   std::to_string(index % width) + ", outside its bounds " + std::to_string(low) +
                   " to " + std::to_string(high);
        }
        for (const Span& span : spans_of(columns, width)) {
            if (span.kind != "quaternion" || span.start + 4 > width) continue;
            for (std::size_t start = span.start; start < numbers.size(); start += width) {
                const double* first = &numbers[start];
                const double length = std::sqrt(std::inner_product(first, first + 4, first, 0.0));
                if (std::abs(length - 1) <= unit_tolerance) continue;
                return "has a quaternion of length " + std::to_string(length) + ", from column " +
                       std::to_string(span.start) + " on";
            }
        }
        return "";
    }

    std::string key_;
    Bounds bounds_;
    std::size_t width_ = 0;  // 0 if no option fixes it
    std::string source_;     // the option that does
    std::optional<Shape> shape_;
};

}  // namespace tempoact::detail
