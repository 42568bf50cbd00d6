// The one exception type.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace tempoact {

/// A failure whose code is stable across releases, and whose `what()` names the cause.
class Error : public std::runtime_error {
public:
    Error(std::string code, const std::string& message)
        : std::runtime_error(message), code_(std::move(code)) {}

    const std::string& code() const noexcept { return code_; }

private:
    std::string code_;
};

}  // namespace tempoact
