// An observation's fixed form, which lets a tick check it and copy it without allocating.
#pragma once

#include <algorithm>

#include "tempoact/value.hpp"

namespace tempoact::detail {

class Layout {
public:
    explicit Layout(const Value& example, const std::string& name = "observation")
        : type_(type_of(example)),
          mismatch_("bad_input", name + " must be " + describe(example) + ", as in the example") {
        if (example.is<Map>()) {
            for (const auto& [key, each] : example.as<Map>()) {
                keys_.push_back(key);
                members_.emplace_back(each, name + "['" + key + "']");
            }
        } else if (example.is<List>()) {
            for (const Value& each : example.as<List>()) {
                members_.emplace_back(each, name + "[" + std::to_string(members_.size()) + "]");
            }
        } else if (example.is<Array>()) {
            dtype_ = example.as<Array>().dtype();
            shape_ = example.as<Array>().shape();
            bytes_ = example.as<Array>().bytes().size();
        } else {
            room_ = room_for(example);
        }
        for (const Layout& member : members_) bytes_ += member.bytes_;
    }

    /// Of its arrays.
    std::size_t bytes() const noexcept { return bytes_; }

    /// Returns null if the value fits.
    const Error* check(const Value& value) const noexcept {
        if (!value.has_type_of(type_) || !fits(value)) return &mismatch_;
        const Error* error = nullptr;
        auto member = members_.begin();
        const auto check_member = [&](const Value& each) {
            if (!error) error = member++->check(each);
        };
        if (value.is<Map>()) {
            for (const auto& entry : value.as<Map>()) check_member(entry.second);
        } else if (value.is<List>()) {
            for (const Value& each : value.as<List>()) check_member(each);
        }
        return error;
    }

    /// Gives a copy of the example the room for any value that fits.
    static void reserve(Value& slot) {
        if (slot.is<Map>()) {
            for (auto& entry : slot.as<Map>()) reserve(entry.second);
        } else if (slot.is<List>()) {
            for (Value& each : slot.as<List>()) reserve(each);
        } else if (slot.is<std::string>()) {
            slot.as<std::string>().reserve(room_for(slot));
        } else if (slot.is<Bytes>()) {
            slot.as<Bytes>().reserve(room_for(slot));
        }
    }

    /// The value must fit, and the slot must have been given room.
    static void copy(const Value& value, Value& slot) noexcept {
        if (value.is<Map>()) {  // whose own assignment would rebuild its entries
            auto target = slot.as<Map>().begin();
            for (const auto& entry : value.as<Map>()) copy(entry.second, target++->second);
        } else if (value.is<List>()) {
            auto target = slot.as<List>().begin();
            for (const Value& each : value.as<List>()) copy(each, *target++);
        } else {
            slot = value;
        }
    }

private:
    static constexpr std::size_t least_room = 1024;

    static std::size_t length(const Value& value) noexcept {
        if (value.is<std::string>()) return value.text().size();
        return value.is<Bytes>() ? value.as<Bytes>().size() : 0;
    }

    static std::size_t room_for(const Value& value) { return std::max(least_room, length(value)); }

    static Value type_of(const Value& value) {
        if (value.is<Array>()) return Array::zeros<float>({0});
        return value.is<Map>() ? Map() : value.is<List>() ? List() : value;
    }

    static std::string describe(const Value& value) {
        if (value.is<Map>()) {
            std::string keys;
            for (const auto& entry : value.as<Map>()) keys += (keys.empty() ? "" : ", ") + entry.first;
            return "a map with the keys [" + keys + "]";
        }
        if (value.is<List>()) return "a list of " + std::to_string(value.as<List>().size());
        if (!value.is<std::string>() && !value.is<Bytes>()) return value.describe();
        return value.describe() + " of at most " + std::to_string(room_for(value)) + " bytes";
    }

    bool fits(const Value& value) const noexcept {
        if (value.is<Map>()) {
            const Map& map = value.as<Map>();
            return std::equal(map.begin(), map.end(), keys_.begin(), keys_.end(),
                              [](const auto& entry, const auto& key) { return entry.first == key; });
        }
        if (value.is<List>()) return value.as<List>().size() == members_.size();
        if (!value.is<Array>()) return length(value) <= room_;
        return value.as<Array>().dtype() == dtype_ && value.as<Array>().shape() == shape_;
    }

    Value type_;
    Error mismatch_;  // made in advance, since a tick could not make it
    std::vector<std::string> keys_;
    std::vector<Layout> members_;
    std::string dtype_;
    Shape shape_;
    std::size_t room_ = 0;  // for text or bytes
    std::size_t bytes_ = 0;
};

}  // namespace tempoact::detail
