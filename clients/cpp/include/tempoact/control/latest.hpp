// Hands the newest value from one thread to another, and neither ever waits: a triple buffer.
#pragma once

#include <array>
#include <atomic>

namespace tempoact::detail {

/// The writer and the reader each own one slot, and trade it for the third. So only the writer
/// ever builds or destroys a value.
template <class T>
class Latest {
public:
    explicit Latest(const T& initial = {}) : slots_{initial, initial, initial} {}

    /// The writer's slot, which holds some older value.
    T& draft() noexcept { return slots_[writing_]; }

    void publish() noexcept { writing_ = trade(writing_ | fresh); }

    void publish(const T& value) {
        draft() = value;
        publish();
    }

    /// The reader moves on to the newest value. Returns whether there was one.
    bool update() noexcept {
        if (!(spare_.load(std::memory_order_relaxed) & fresh)) return false;
        reading_ = trade(reading_);
        return true;
    }

    const T& current() const noexcept { return slots_[reading_]; }

    /// Only before the two threads begin.
    std::array<T, 3>& slots() noexcept { return slots_; }

private:
    static constexpr unsigned fresh = 4;  // beside a slot's number: the reader has not seen it
    static_assert(std::atomic<unsigned>::is_always_lock_free);

    unsigned trade(unsigned slot) noexcept {
        return spare_.exchange(slot, std::memory_order_acq_rel) & ~fresh;
    }

    std::array<T, 3> slots_;
    unsigned writing_ = 0;
    unsigned reading_ = 1;
    std::atomic<unsigned> spare_{2};
};

}  // namespace tempoact::detail
