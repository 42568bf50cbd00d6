// Keeps NaN and infinity, which a failed sensor gives, away from the model.
#pragma once

#include <algorithm>
#include <cmath>

#include "tempoact/value.hpp"

namespace tempoact::detail {

template <class T>
bool are_finite(const T* numbers, std::size_t count) {
    return std::all_of(numbers, numbers + count, [](T each) { return std::isfinite(each); });
}

inline bool is_finite(const Value& leaf) {
    if (!leaf.is<Array>()) return !leaf.is<double>() || std::isfinite(leaf.number());
    const Array& array = leaf.as<Array>();
    if (array.holds<float>()) return are_finite(array.data<float>(), array.size());
    return !array.holds<double>() || are_finite(array.data<double>(), array.size());
}

/// Anything goes below the names in `allowed`. Each is a key at any depth, or a dotted path.
inline void check_finite(const Value& value, const std::vector<std::string>& allowed,
                         const std::string& path = "") {
    const auto is_allowed = [&](const std::string& name) {
        return std::find(allowed.begin(), allowed.end(), name) != allowed.end();
    };
    if (value.is<Map>()) {
        for (const auto& [key, each] : value.as<Map>()) {
            const std::string below = path.empty() ? key : path + "." + key;
            if (!is_allowed(key) && !is_allowed(below)) check_finite(each, allowed, below);
        }
    } else if (value.is<List>()) {
        for (const Value& each : value.as<List>()) check_finite(each, allowed, path);
    } else if (!is_finite(value)) {
        throw Error("bad_input", "'" + path + "' has a NaN or infinite value, and is not in allow_nonfinite");
    }
}

}  // namespace tempoact::detail
