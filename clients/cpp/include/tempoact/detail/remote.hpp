// The client's half of one session: inputs until they are answered, and chunks until taken.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <tuple>

#include "tempoact/chunk.hpp"
#include "tempoact/detail/clock.hpp"
#include "tempoact/detail/link.hpp"
#include "tempoact/options.hpp"

namespace tempoact::detail {

template <class Container, class Predicate>
void remove_where(Container& container, Predicate matches) {
    container.erase(std::remove_if(container.begin(), container.end(), matches), container.end());
}

inline constexpr std::size_t robots_revision = 3;  // which added `Ping` and `speed`

/// The hub's `Welcome`.
struct Limits {
    std::size_t input_window = 0;
    std::size_t buffer_chunks = 0;
    std::size_t max_message_bytes = 0;
    std::size_t revision = 0;
};

/// An `Open`, but for the session's id and token.
struct Spec {
    Map fields;
    Payload init;
    bool is_lossless = false;
};

struct Assignment {
    std::int64_t epoch = 0;
    std::string worker;
    std::string version;
    double rate = 0;
    std::int64_t chunk_items = 0;
    std::map<std::string, std::vector<Columns>> actions;  // by output, or under "" for any
};

struct Ending {
    std::string reason;
    Error error;
};

struct Refusal {
    std::int64_t input_id;
    Error error;
    bool stale = false;
};

class Remote {
public:
    Remote(Link& link, const Limits& limits, Spec spec)
        : link_(link), limits_(limits), is_lossless_(spec.is_lossless) {
        spec.init.check_size(limits.max_message_bytes);
        if (spec.fields.count("control")) next_chunk_due_at = -never;
        spec.fields.insert({{"token", token_}, {"init", spec.init.field()}});
        send("Open", std::move(spec.fields), spec.init.parts);
    }

    const std::string id = random_id();
    std::optional<Assignment> assigned;
    std::optional<Ending> ended;
    bool is_queued = false;
    std::string delay;         // why it waits for another worker, if it does
    bool steps_only = false;   // each input then tells of the chunks, so reports can be rare
    bool is_attached = false;  // the hub at the other end of the link knows this session
    std::deque<Chunk> chunks;
    std::int64_t dropped_chunks = 0;
    std::deque<Refusal> refusals;
    std::optional<double> next_chunk_due_at;  // a control loop's, from which it reports its credit

    void check_open() const {
        if (ended) throw ended->error;
    }

    bool can_queue_step() const {
        const std::size_t steps = std::count_if(inputs_.begin(), inputs_.end(), is_step);
        // Answers that nobody waited for stay in the buffer, which must not grow without end.
        return steps < limits_.input_window && chunks.size() <= limits_.buffer_chunks + steps;
    }

    bool has_delivered_all() const { return is_attached && in_window_.empty(); }
    bool is_acknowledged(std::int64_t input_id) const { return is_attached && input_id <= ack_; }
    std::int64_t last_id() const { return last_id_; }

    /// Never waits. A streamed input that is still waiting for room in the window is replaced.
    std::int64_t submit(const std::string& mode, Payload value, Value observed = nullptr) {
        check_open();
        value.check_size(limits_.max_message_bytes);
        const std::int64_t kept_id = mode == "step" || mode == "pause" ? 0 : sent_id_;
        remove_where(inputs_,
                     [&](const Input& each) { return !is_step(each) && each.id > kept_id; });
        inputs_.push_back({++last_id_, mode, std::move(value), std::move(observed)});
        flush();
        return last_id_;
    }

    /// Sends a `Report` if it would tell the hub anything new.
    void report(bool hungry = false) {
        const std::size_t held = is_lossless_ ? std::min(chunks.size(), limits_.buffer_chunks) : 0;
        const auto limit = received_ + static_cast<std::int64_t>(limits_.buffer_chunks - held);
        const std::tuple state(received_, limit, hungry);
        if (!is_attached || state <= reported_) return;
        if (steps_only && now_s() < reported_at_ + beat_s) return;
        reported_ = state;
        reported_at_ = now_s();
        Map fields{{"received", received_}, {"limit", limit}, {"hungry", hungry}};
        if (next_chunk_due_at) {
            const double now = now_s();
            fields.insert(
                {{"credit_s", std::max(0.0, *next_chunk_due_at - now)}, {"clock_s", now}});
        }
        send("Report", std::move(fields));
    }

    /// Carries the session over to a new link.
    void resume() {
        is_attached = false;
        send("Resume", {{"token", token_}, {"epoch", assigned->epoch}, {"received", received_}});
    }

    void close() {
        if (ended) return;
        send("Close", {});
        end({"closed", Error("closed", "the session is closed")});
    }

    void end(Ending ending) {
        ended = std::move(ending);
        is_attached = false;
        inputs_.clear();
    }

    void receive(Incoming& message) {
        if (message.type == "Chunk") {
            take_chunk(message);
        } else if (message.type == "Grant") {
            acknowledge(message.fields["ack"].integer());
        } else if (message.type == "Refused") {
            take_refusal(message);
        } else if (message.type == "Assigned") {
            assign(message.fields);
        } else if (message.type == "Queued") {
            is_queued = true;
            if (assigned) delay = message.fields["cause"].text();
        } else if (message.type == "Closed") {
            end({message.fields["reason"].text(), message.error()});
        }
    }

private:
    struct Input {
        std::int64_t id;
        std::string mode;
        Payload value;
        Value observed;
    };

    /// One that is kept until it is answered, unlike a robot's observation.
    static bool is_step(const Input& input) {
        return input.mode == "step" && !input.observed.is<Map>();
    }

    static std::map<std::string, std::vector<Columns>> read_actions(const Value& fields) {
        std::map<std::string, std::vector<Columns>> actions;
        if (!fields.as<Map>().count("actions") || !fields["actions"].is<Map>()) return actions;
        for (const auto& [name, columns] : fields["actions"].as<Map>()) {
            for (const Value& each : columns.as<List>()) {
                const auto count = static_cast<std::size_t>(each.as<List>().at(1).integer());
                actions[name].push_back({each.as<List>().at(0).text(), count});
            }
        }
        return actions;
    }

    static std::string random_id() {
        std::string id;
        for (std::uint8_t byte : random_bytes(16)) id += "0123456789abcdef"[byte % 16];
        return id;
    }

    void assign(const Value& fields) {
        if (!assigned) received_ = fields["next_index"].integer();
        assigned = {fields["epoch"].integer(),       fields["worker"].text(),
                    fields["version"].text(),        fields["rate"].number(),
                    fields["chunk_items"].integer(), read_actions(fields)};
        const std::string& cause = fields["cause"].text();
        if (cause == "snapshot" || cause == "reopen") {
            reset_ = fields["rebuilt"].as<bool>() ? "rebuilt" : cause;
        }
        is_attached = true;
        is_queued = false;
        in_window_.clear();
        sent_id_ = ack_ = 0;
        reported_ = {-1, 0, false};
        reported_at_ = -never;
        delay.clear();
        report();
        flush();
    }

    void take_chunk(Incoming& message) {
        const Value& fields = message.fields;
        const std::int64_t input_id = fields["input_id"].integer();
        received_ = fields["index"].integer() + 1;
        const bool paused = fields.as<Map>().count("paused") && fields["paused"].as<bool>();
        const bool is_used_up = std::any_of(inputs_.begin(), inputs_.end(), [&](const Input& each) {
            return each.id == input_id && (paused || each.mode != "hold");
        });
        if (is_used_up)
            remove_where(inputs_, [&](const Input& each) { return each.id <= input_id; });
        acknowledge(fields["ack"].integer());
        try {
            Value data = unpack(fields["data"], std::move(message.parts));
            add({received_ - 1, input_id, fields["items"].integer(), std::move(data),
                 fields["final"].as<bool>(), assigned->version, std::exchange(reset_, {}),
                 fields["queue_s"].number(), fields["compute_s"].number(),
                 fields["batch_size"].integer(), paused});
        } catch (const Error& error) {
            add({input_id, error});
        }
    }

    void add(Chunk chunk) {
        chunks.push_back(std::move(chunk));
        if (is_lossless_ || chunks.size() <= limits_.buffer_chunks) return;
        if (chunks[1].reset.empty())
            chunks[1].reset = chunks[0].reset;  // the reader must hear of it
        chunks.pop_front();
        ++dropped_chunks;
    }

    void add(Refusal refusal) {
        refusals.push_back(std::move(refusal));
        if (refusals.size() > limits_.input_window) refusals.pop_front();
    }

    void take_refusal(const Incoming& message) {
        const Value& fields = message.fields;
        const std::int64_t input_id = fields["input_id"].integer();
        // A change of epoch repeats refusals, and has had the input sent again.
        if (fields["epoch"].integer() != assigned->epoch) return;
        if (std::count(refused_ids_.begin(), refused_ids_.end(), input_id)) return;
        refused_ids_.push_back(input_id);
        if (refused_ids_.size() > 2 * limits_.input_window) refused_ids_.pop_front();

        add({input_id, message.error(), fields["stale"].as<bool>()});
        const bool stopped = fields["stopped"].as<bool>();
        remove_where(inputs_, [&](const Input& each) {
            return each.id == input_id || (stopped && each.id < input_id && !is_step(each));
        });
        if (fields["by_hub"].as<bool>()) {
            remove_where(in_window_, [&](std::int64_t each) { return each == input_id; });
            flush();
        }
    }

    void acknowledge(std::int64_t ack) {
        ack_ = std::max(ack_, ack);
        remove_where(in_window_, [&](std::int64_t each) { return each <= ack; });
        std::int64_t in_force = 0;
        for (const Input& each : inputs_) in_force = each.id <= ack ? each.id : in_force;
        remove_where(inputs_,
                     [&](const Input& each) { return !is_step(each) && each.id < in_force; });
        flush();
    }

    void flush() {
        for (const Input& each : inputs_) {
            if (each.id <= sent_id_) continue;
            if (!is_attached || in_window_.size() >= limits_.input_window) return;
            sent_id_ = each.id;
            if (each.id > ack_) in_window_.push_back(each.id);  // or the hub drops it as a repeat
            send("Input",
                 {{"epoch", assigned->epoch},
                  {"id", each.id},
                  {"mode", each.mode},
                  {"value", each.value.field()},
                  {"received", received_},
                  {"observed", each.observed}},
                 each.value.parts);
        }
    }

    void send(const char* type, Map fields, std::shared_ptr<const Parts> parts = nullptr) {
        fields.emplace("session", id);
        link_.send(type, std::move(fields), std::move(parts));
    }

    Link& link_;
    const Limits limits_;
    const bool is_lossless_;
    const Bytes token_ = random_bytes(16);
    // What a new owner would have to be told: the unanswered steps, and the streamed inputs from
    // the last acknowledged one on, since a newer one may yet be refused.
    std::vector<Input> inputs_;
    std::vector<std::int64_t> in_window_;
    std::deque<std::int64_t> refused_ids_;
    std::int64_t last_id_ = 0;
    std::int64_t sent_id_ = 0;
    std::int64_t ack_ = 0;
    std::int64_t received_ = 0;
    std::tuple<std::int64_t, std::int64_t, bool> reported_;
    double reported_at_ = -never;
    std::string reset_;  // for the next chunk
};

}  // namespace tempoact::detail
