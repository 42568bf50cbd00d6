// What NumPy calls an array: elements of one type, in C order, with a shape.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tempoact/error.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrays travel as little-endian bytes");

namespace tempoact {

using Bytes = std::vector<std::uint8_t>;
using Shape = std::vector<std::size_t>;

/// NumPy's text for T, such as "<f4" for float.
template <class T>
std::string dtype_of() {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "an array holds plain numbers");
    const char kind = std::is_same_v<T, bool>       ? 'b'
                      : std::is_floating_point_v<T> ? 'f'
                      : std::is_signed_v<T>         ? 'i'
                                                    : 'u';
    return {sizeof(T) == 1 ? '|' : '<', kind, static_cast<char>('0' + sizeof(T))};
}

/// It owns its elements, so a copy is deep.
class Array {
public:
    Array(std::string dtype, Shape shape, Bytes bytes)
        : dtype_(std::move(dtype)), shape_(std::move(shape)), bytes_(std::move(bytes)) {
        if (bytes_.size() != count_bytes(dtype_, shape_)) {
            throw Error("bad_input",
                        std::to_string(bytes_.size()) + " bytes do not make " + describe());
        }
    }

    template <class T>
    static Array zeros(const Shape& shape) {
        return {dtype_of<T>(), shape, Bytes(count_bytes(dtype_of<T>(), shape))};
    }

    /// An array of one dimension.
    template <class T>
    static Array of(std::initializer_list<T> elements) {
        Array array = zeros<T>({elements.size()});
        std::copy(elements.begin(), elements.end(), array.data<T>());
        return array;
    }

    const std::string& dtype() const noexcept { return dtype_; }
    const Shape& shape() const noexcept { return shape_; }
    const Bytes& bytes() const& noexcept { return bytes_; }
    Bytes bytes() && noexcept { return std::move(bytes_); }

    /// The number of elements.
    std::size_t size() const { return bytes_.size() / element_bytes(dtype_); }

    template <class T>
    bool holds() const {
        return dtype_ == dtype_of<T>();
    }

    /// Throws unless the elements are of type T.
    template <class T>
    const T* data() const {
        if (!holds<T>()) throw Error("bad_input", describe() + " was read as " + dtype_of<T>());
        return reinterpret_cast<const T*>(bytes_.data());
    }

    template <class T>
    T* data() {
        return const_cast<T*>(std::as_const(*this).template data<T>());
    }

    std::string describe() const {
        std::string sides;
        for (std::size_t side : shape_) sides += (sides.empty() ? "" : ", ") + std::to_string(side);
        return "a " + dtype_ + " array of shape [" + sides + "]";
    }

private:
    static std::size_t element_bytes(const std::string& dtype) {
        for (const char* known : {"|b1", "|i1", "|u1", "<i2", "<i4", "<i8", "<u2", "<u4", "<u8",
                                  "<f2", "<f4", "<f8", "<c8"}) {
            if (dtype == known) return static_cast<std::size_t>(dtype[2] - '0');
        }
        if (dtype == "<c16") return 16;
        throw Error("bad_input", "the dtype '" + dtype + "' cannot be sent");
    }

    static std::size_t count_bytes(const std::string& dtype, const Shape& shape) {
        std::size_t count = element_bytes(dtype);
        for (std::size_t side : shape) {
            if (__builtin_mul_overflow(count, side, &count)) {
                throw Error("too_large", "an array's shape has more elements than memory can hold");
            }
        }
        return count;
    }

    std::string dtype_;
    Shape shape_;
    Bytes bytes_;
};

}  // namespace tempoact
