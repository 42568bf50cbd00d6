// A client's sessions and its one link, which is replaced whenever it fails. It does no I/O.
#pragma once

#include <map>
#include <memory>

#include "tempoact/detail/remote.hpp"

namespace tempoact::detail {

class Dialler {
public:
    Dialler() { link_.send("Hello"); }
    Dialler(const Dialler&) = delete;  // its sessions refer to its link

    std::optional<Limits> limits;
    std::optional<Error> fault;  // the last message that either side could not read
    double heard_at = -never;
    bool has_left = false;
    std::int64_t answered_ping = 0;  // the number of the last

    /// An open that was given up stays on the link until the hub answers, which it may never.
    bool can_open() const { return is_welcome_ && link_.unacked_bytes() < most_unacked_bytes; }

    std::shared_ptr<Remote> open(const Spec& spec) {
        auto remote = std::make_shared<Remote>(link_, *limits, spec);
        return sessions_[remote->id] = remote;
    }

    void leave() { link_.send("Goodbye", {{"request", goodbye}}); }

    /// Returns its number, or 0 if the hub is too old for it.
    std::int64_t ping() {
        if (limits->revision < robots_revision) return 0;
        link_.send("Ping", {{"request", ++last_request_}});
        return last_request_;
    }

    void receive(Parts frames, double now) {
        try {
            Incoming packet(std::move(frames));
            if (packet.type == "Fault" && packet.seq == 0) {
                fault = packet.error();
            } else if (packet.link != link_.token()) {
                return;
            } else if (packet.type == "Reset") {
                redial("the hub restarted, or gave up on this link", /*can_resume=*/true);
            } else {
                heard_at = now;
                if (link_.receive(packet)) deliver(packet);
            }
        } catch (const Error& error) {
            fault = error;
        }
    }

    /// Call this at the end of each turn. Returns when the next turn is due.
    double advance(double now) {
        for (auto each = sessions_.begin(); each != sessions_.end();) {
            each->second->report();
            each = each->second->ended ? sessions_.erase(each) : std::next(each);
        }
        if (now < beat_at_) return beat_at_;
        if (link_.silent_s() >= lease_s_) {
            redial("the hub was silent for a whole lease", /*can_resume=*/false);
        } else if (link_.unacked_s() >= 2 * lease_s_) {
            redial("the hub stopped acknowledging messages", /*can_resume=*/true);
        }
        link_.beat();
        return beat_at_ = now + beat_s;
    }

    std::vector<Outgoing> take_outgoing() { return link_.take_outgoing(); }

private:
    void deliver(Incoming& message) {
        const Map& fields = message.fields.as<Map>();
        if (const auto name = fields.find("session"); name != fields.end()) {
            const auto found = sessions_.find(name->second.text());
            if (found != sessions_.end() && !found->second->ended) found->second->receive(message);
        } else if (message.type == "Welcome") {
            welcome(message.fields);
        } else if (message.type == "Fault") {
            fault = message.error();
        } else if (message.type == "Reply") {
            const std::int64_t request = message.fields["request"].integer();
            has_left |= request == goodbye;
            answered_ping = std::max(answered_ping, request);
        }
    }

    void welcome(const Value& fields) {
        const auto size = [&](const char* key) {
            return static_cast<std::size_t>(fields[key].integer());
        };
        is_welcome_ = true;
        lease_s_ = fields["lease_s"].number();
        limits = {size("input_window"), size("buffer_chunks"), size("max_message_bytes"),
                  fields.as<Map>().count("revision") ? size("revision") : 0};
    }

    void redial(const std::string& cause, bool can_resume) {
        link_ = Link();
        is_welcome_ = false;
        if (!can_resume) lease_s_ = never;
        link_.send("Hello");
        const Error error("disconnected", "the connection to the server was lost: " + cause);
        for (auto& [id, remote] : sessions_) {
            if (remote->ended) continue;
            can_resume && remote->assigned ? remote->resume() : remote->end({"lost", error});
        }
    }

    static constexpr std::size_t most_unacked_bytes = 64 << 20;
    static constexpr std::int64_t goodbye = 1;  // its request's number

    Link link_;
    std::int64_t last_request_ = goodbye;
    bool is_welcome_ = false;  // the hub has answered on this link
    double lease_s_ = never;   // a link with no session to resume waits for as long as it takes
    double beat_at_ = now_s() + beat_s;
    std::map<std::string, std::shared_ptr<Remote>> sessions_;
};

}  // namespace tempoact::detail
