// What a model takes and gives: numbers, text, bytes and arrays, in nested lists and maps.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tempoact/array.hpp"

namespace tempoact {

class Value;
using List = std::vector<Value>;
using Map = std::map<std::string, Value, std::less<>>;

/// One of: nullptr_t, bool, int64_t, double, string, Bytes, Array, List and Map.
class Value {
public:
    Value(std::nullptr_t = nullptr) {}
    Value(const char* text) : held_(std::string(text)) {}
    Value(std::string text) : held_(std::move(text)) {}
    Value(Bytes bytes) : held_(std::move(bytes)) {}
    Value(Array array) : held_(std::move(array)) {}
    Value(List list) : held_(std::move(list)) {}
    Value(Map map) : held_(std::move(map)) {}

    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
    Value(T number) {
        if constexpr (std::is_same_v<T, bool>) {
            held_ = number;
        } else if constexpr (std::is_floating_point_v<T>) {
            held_ = static_cast<double>(number);
        } else {
            held_ = static_cast<std::int64_t>(number);
            if (number > 0 && static_cast<std::int64_t>(number) < 0) {
                throw Error("bad_input", std::to_string(number) + " does not fit in an int64_t");
            }
        }
    }

    template <class T>
    Value(const std::optional<T>& maybe) : Value(maybe ? Value(*maybe) : Value()) {}

    template <class T>
    bool is() const noexcept {
        return std::holds_alternative<T>(held_);
    }

    /// Throws unless it holds a T.
    template <class T>
    const T& as() const {
        if (const T* held = std::get_if<T>(&held_)) return *held;
        throw Error("bad_input", describe() + " was read as another type");
    }

    template <class T>
    T& as() {
        return const_cast<T&>(std::as_const(*this).template as<T>());
    }

    std::int64_t integer() const { return as<std::int64_t>(); }
    double number() const { return is<double>() ? as<double>() : static_cast<double>(integer()); }
    const std::string& text() const { return as<std::string>(); }

    /// A map's entry, which must exist. To add one, use `as<Map>()`.
    const Value& operator[](std::string_view key) const {
        const auto found = as<Map>().find(key);
        if (found != as<Map>().end()) return found->second;
        throw Error("bad_input", "there is no key '" + std::string(key) + "'");
    }

    Value& operator[](std::string_view key) { return const_cast<Value&>(std::as_const(*this)[key]); }

    bool has_type_of(const Value& other) const noexcept {
        return held_.index() == other.held_.index();
    }

    std::string describe() const {
        static constexpr const char* names[] = {"nil",   "a bool",   "an integer", "a float", "text",
                                                "bytes", "an array", "a list",     "a map"};
        return is<Array>() ? std::get<Array>(held_).describe() : names[held_.index()];
    }

private:
    std::variant<std::nullptr_t, bool, std::int64_t, double, std::string, Bytes, Array, List, Map>
        held_;
};

}  // namespace tempoact
