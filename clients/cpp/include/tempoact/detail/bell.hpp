// Wakes one sleeping thread from any other, without a lock.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "tempoact/error.hpp"

namespace tempoact::detail {

class Bell {
public:
    Bell() {
        if (pipe2(ends_, O_NONBLOCK | O_CLOEXEC) == 0) return;
        throw Error("start_failed", std::string("cannot make a pipe: ") + std::strerror(errno));
    }
    Bell(const Bell&) = delete;
    ~Bell() {
        for (int end : ends_) close(end);
    }

    int descriptor() const noexcept { return ends_[0]; }

    /// If the pipe is full, it is ringing already.
    void ring() noexcept { [[maybe_unused]] const auto written = write(ends_[1], "!", 1); }

    /// It may return early.
    void wait(double seconds) noexcept {
        const auto nanoseconds = static_cast<long long>(seconds * 1e9);
        const timespec timeout{static_cast<time_t>(nanoseconds / 1'000'000'000),
                               static_cast<long>(nanoseconds % 1'000'000'000)};
        pollfd item{ends_[0], POLLIN, 0};
        if (ppoll(&item, 1, &timeout, nullptr) > 0) silence();
    }

    void silence() noexcept {
        char rings[256];
        [[maybe_unused]] const auto count = read(ends_[0], rings, sizeof rings);
    }

private:
    int ends_[2];
};

}  // namespace tempoact::detail
