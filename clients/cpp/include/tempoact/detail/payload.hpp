// Values as msgpack. In a payload, arrays and long bytes travel beside it as parts.
#pragma once

#include <cstring>
#include <memory>
#include <msgpack/object.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>

#include "tempoact/value.hpp"

namespace tempoact::detail {

using Parts = std::vector<Bytes>;

inline constexpr std::size_t max_depth = 32;
inline constexpr std::size_t max_parts = 256;
inline constexpr std::size_t max_header_bytes = 64 * 1024;
inline constexpr std::size_t max_inline_bytes = 4096;
inline constexpr std::int8_t array_extension = 1;
inline constexpr std::int8_t bytes_extension = 2;

inline const char* chars(const Bytes& bytes) { return reinterpret_cast<const char*>(bytes.data()); }

class Encoder {
public:
    /// Without `parts`, all bytes stay inline, and the value may hold no array.
    static Bytes encode(Value value, Parts* parts = nullptr) {
        Encoder encoder(parts);
        encoder.add(value, 0);
        return std::move(encoder.bytes_);
    }

    /// For msgpack's packer.
    void write(const char* data, std::size_t size) { bytes_.insert(bytes_.end(), data, data + size); }

private:
    explicit Encoder(Parts* parts) : parts_(parts) {}

    void add(Value& value, std::size_t depth) {
        if (depth >= max_depth && (value.is<List>() || value.is<Map>())) {
            throw Error("too_large", "the value nests deeper than 32 levels");
        }
        if (value.is<Map>()) {
            packer_.pack_map(length(value.as<Map>()));
            for (auto& [key, each] : value.as<Map>()) {
                add_text(key);
                add(each, depth + 1);
            }
        } else if (value.is<List>()) {
            packer_.pack_array(length(value.as<List>()));
            for (Value& each : value.as<List>()) add(each, depth + 1);
        } else if (value.is<Array>()) {
            Array& array = value.as<Array>();
            const List shape(array.shape().begin(), array.shape().end());
            const Bytes description = encode(List{array.dtype(), shape});
            add_part(array_extension, description, std::move(array).bytes());
        } else if (value.is<Bytes>()) {
            add_bytes(value.as<Bytes>());
        } else if (value.is<std::string>()) {
            add_text(value.text());
        } else if (value.is<double>()) {
            add_float(value.number());
        } else if (value.is<std::int64_t>()) {
            packer_.pack_int64(value.integer());
        } else if (value.is<bool>()) {
            value.as<bool>() ? packer_.pack_true() : packer_.pack_false();
        } else {
            packer_.pack_nil();
        }
    }

    void add_text(const std::string& text) {
        packer_.pack_str(length(text)).pack_str_body(text.data(), length(text));
    }

    void add_bytes(Bytes& bytes) {
        if (parts_ && bytes.size() > max_inline_bytes) {
            add_part(bytes_extension, {}, std::move(bytes));
        } else {
            packer_.pack_bin(length(bytes)).pack_bin_body(chars(bytes), length(bytes));
        }
    }

    /// The packer would turn 1.0 into an integer, and the model would get another type.
    void add_float(double number) {
        std::uint8_t little_endian[sizeof number];
        std::memcpy(little_endian, &number, sizeof number);
        bytes_.push_back(0xcb);
        bytes_.insert(bytes_.end(), std::rbegin(little_endian), std::rend(little_endian));
    }

    void add_part(std::int8_t extension, const Bytes& data, Bytes part) {
        packer_.pack_ext(data.size(), extension).pack_ext_body(chars(data), length(data));
        parts_->push_back(std::move(part));
    }

    template <class Container>
    static std::uint32_t length(const Container& container) {
        return static_cast<std::uint32_t>(container.size());
    }

    Parts* parts_;
    Bytes bytes_;
    msgpack::packer<Encoder> packer_{*this};
};

class Decoder {
public:
    static Value decode(const Bytes& bytes, Parts parts = {}) {
        // No container can have more entries than the text has bytes.
        const std::size_t n = bytes.size();
        const msgpack::unpack_limit limit(n, n, n, n, n, max_depth + 1);
        try {
            const auto root = msgpack::unpack(chars(bytes), n, nullptr, nullptr, limit);
            return Decoder(std::move(parts)).read(root.get());
        } catch (const std::runtime_error& error) {
            throw Error("bad_message", std::string("unreadable value: ") + error.what());
        }
    }

private:
    explicit Decoder(Parts parts) : parts_(std::move(parts)) {}

    Value read(const msgpack::object& object) {
        const auto& via = object.via;
        switch (object.type) {
            case msgpack::type::BOOLEAN:
                return via.boolean;
            case msgpack::type::POSITIVE_INTEGER:
                return via.u64;
            case msgpack::type::NEGATIVE_INTEGER:
                return via.i64;
            case msgpack::type::FLOAT32:
            case msgpack::type::FLOAT64:
                return via.f64;
            case msgpack::type::STR:
                return std::string(via.str.ptr, via.str.size);
            case msgpack::type::BIN:
                return Bytes(via.bin.ptr, via.bin.ptr + via.bin.size);
            case msgpack::type::ARRAY:
                return read_list(via.array);
            case msgpack::type::MAP:
                return read_map(via.map);
            case msgpack::type::EXT:
                return read_part(via.ext);
            default:
                return nullptr;
        }
    }

    List read_list(const msgpack::object_array& array) {
        List list;
        for (std::uint32_t i = 0; i < array.size; ++i) list.push_back(read(array.ptr[i]));
        return list;
    }

    Map read_map(const msgpack::object_map& entries) {
        Map map;
        for (std::uint32_t i = 0; i < entries.size; ++i) {
            map.emplace(read(entries.ptr[i].key).text(), read(entries.ptr[i].val));
        }
        return map;
    }

    Value read_part(const msgpack::object_ext& extension) {
        if (taken_ == parts_.size()) throw Error("bad_message", "a part is missing");
        Bytes part = std::move(parts_[taken_++]);
        if (extension.type() == bytes_extension) return part;
        if (extension.type() != array_extension) throw Error("bad_message", "unknown extension");
        const List pair = decode({extension.data(), extension.data() + extension.size}).as<List>();
        if (pair.size() != 2) throw Error("bad_message", "an array needs a dtype and a shape");
        Shape shape;
        for (const Value& side : pair[1].as<List>()) {
            shape.push_back(static_cast<std::size_t>(side.integer()));
        }
        return Array(pair[0].text(), std::move(shape), std::move(part));
    }

    Parts parts_;
    std::size_t taken_ = 0;
};

/// A packed value. Its copies share its parts, so keeping it for a resend costs little.
struct Payload {
    explicit Payload(Value value = nullptr) {
        Parts taken;
        header = Encoder::encode(std::move(value), &taken);
        check_limit(header.size(), max_header_bytes, "bytes outside arrays");
        check_limit(taken.size(), max_parts, "arrays");
        parts = std::make_shared<const Parts>(std::move(taken));
    }

    void check_size(std::size_t max_bytes) const {
        std::size_t bytes = header.size();
        for (const Bytes& part : *parts) bytes += part.size();
        check_limit(bytes, max_bytes, "bytes");
    }

    /// What stands for it among a message's fields.
    Value field() const { return List{header, parts->size()}; }

    Bytes header;
    std::shared_ptr<const Parts> parts;

private:
    static void check_limit(std::size_t count, std::size_t limit, const std::string& unit) {
        if (count <= limit) return;
        throw Error("too_large", "the value has " + std::to_string(count) + " " + unit +
                                     "; the limit is " + std::to_string(limit));
    }
};

inline Value unpack(const Value& field, Parts parts) {
    if (field.as<List>().empty()) throw Error("bad_message", "a payload has no header");
    return Decoder::decode(field.as<List>().front().as<Bytes>(), std::move(parts));
}

}  // namespace tempoact::detail
