// The key files that `tempoact keygen` writes.
#pragma once

#include <cerrno>
#include <cstring>
#include <fstream>
#include <string>

#include "tempoact/error.hpp"

namespace tempoact::detail {

struct Keys {
    std::string public_key;
    std::string secret_key;
    std::string hub_key;
};

/// A key file is one flat JSON object, and Z85 needs no escapes, so this needs no JSON library.
inline std::string json_member(const std::string& json, const std::string& name) {
    const std::size_t key = json.find('"' + name + '"');
    if (key == json.npos) return "";
    const std::size_t start = json.find_first_not_of(" \t\r\n:", key + name.size() + 2);
    if (start == json.npos) return "";
    if (json[start] == '"') return json.substr(start + 1, json.find('"', start + 1) - start - 1);
    return json.substr(start, json.find_first_of(" \t\r\n,}", start) - start);
}

inline Keys read_keys(const std::string& path) {
    const auto failure = [&](const std::string& cause) {
        return Error("bad_config", "cannot read the key file " + path + ": " + cause);
    };
    std::ifstream file(path);
    std::string json(4096, '\0');
    file.read(json.data(), static_cast<std::streamsize>(json.size()));
    if (!file.is_open() || file.bad()) throw failure(std::strerror(errno));
    if (json_member(json, "format") != "tempoact.key" || json_member(json, "version") != "1") {
        throw failure("it is not a version 1 tempoact key");
    }
    const auto key = [&](const std::string& name) {
        constexpr auto z85 =
            "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";
        std::string text = json_member(json, name);
        if (text.size() != 40 || text.find_first_not_of(z85) != text.npos) {
            throw failure("'" + name + "' is not 40 characters of Z85");
        }
        return text;
    };
    return {key("public"), key("secret"), key("hub")};
}

}  // namespace tempoact::detail
