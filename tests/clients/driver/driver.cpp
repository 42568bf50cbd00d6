// Lets pytest call the C++ client. Each command on stdin gets one answer on stdout. Both are
// payloads, written as the number of frames and then each frame after its length.

#include <cstdio>
#include <tempoact/client.hpp>

#include "probes.hpp"

// The manual's code, which cpp_support.py extracts so that it is at least compiled.
#include "manual.hpp"

using namespace tempoact;

namespace {

bool read_exactly(void* target, std::size_t size) {
    return !size || std::fread(target, size, 1, stdin) == 1;
}

std::optional<Value> read_command() {
    std::uint32_t count = 0, size = 0;
    if (!read_exactly(&count, sizeof count)) return std::nullopt;
    detail::Parts frames(count);
    for (Bytes& frame : frames) {
        read_exactly(&size, sizeof size);
        frame.resize(size);
        read_exactly(frame.data(), size);
    }
    return detail::Decoder::decode(frames[0], {frames.begin() + 1, frames.end()});
}

void write_answer(const Value& answer) {
    const auto write_number = [](std::size_t number) { std::fwrite(&number, 4, 1, stdout); };
    const auto write_frame = [&](const Bytes& frame) {
        write_number(frame.size());
        if (!frame.empty()) std::fwrite(frame.data(), frame.size(), 1, stdout);
    };
    const detail::Payload payload(answer);
    write_number(1 + payload.parts->size());
    write_frame(payload.header);
    for (const Bytes& part : *payload.parts) write_frame(part);
    std::fflush(stdout);
}

void set(OpenOptions& options, const std::string& name, const Value& value) {
    if (name == "init") options.init = value;
    if (name == "model") options.model = value.text();
    if (name == "label") options.label = value.text();
    if (name == "seed") options.seed = value.integer();
    if (name == "rate") options.rate = value.number();
}

void set(SessionOptions& options, const std::string& name, const Value& value) {
    set(static_cast<OpenOptions&>(options), name, value);
    if (name == "lossless") options.delivery = Delivery::lossless;
}

std::vector<double> numbers(const Value& value) {
    if (!value.is<List>()) return {value.number()};
    std::vector<double> all;
    for (const Value& each : value.as<List>()) all.push_back(each.number());
    return all;
}

std::vector<Columns> columns(const Value& value) {
    if (!value.is<List>()) return {{value.text()}};
    std::vector<Columns> all;
    for (const Value& each : value.as<List>()) {
        const List& pair = each.as<List>();
        all.push_back({pair[0].text(), static_cast<std::size_t>(pair[1].integer())});
    }
    return all;
}

void set(ControlOptions& options, const std::string& name, const Value& value) {
    set(static_cast<OpenOptions&>(options), name, value);
    if (name == "servo_rate") options.servo_rate = value.number();
    if (name == "horizon") options.horizon = value.integer();
    if (name == "weight") options.weight = value.number();
    if (name == "when_starved") options.when_starved = WhenStarved::wait;
    if (name == "prefetch") options.prefetch = value.integer();
    if (name == "max_age") options.max_age_s = value.number();
    if (name == "action_key") options.action_key = value.text();
    if (name == "allow_nonfinite") options.allow_nonfinite = {value.text()};
    if (name == "reopen") options.reopen = value.as<bool>();
    if (name == "fallback") options.fallback = numbers(value);
    if (name == "actions") options.actions = columns(value);
    if (name == "bounds") options.bounds = {numbers(value.as<List>()[0]), numbers(value.as<List>()[1])};
    if (name == "speed") options.speed = value.number();
    if (name == "wait_s") options.wait_s = value.number();
    if (name == "latch") options.latch = value.as<bool>();
}

template <class Options>
Options read_options(const Value& given) {
    Options options;
    for (const auto& [name, value] : given.as<Map>()) set(options, name, value);
    return options;
}

Value to_value(const Error& error) { return List{error.code(), error.what()}; }

Value to_value(const Chunk& chunk) {
    return Map{{"index", chunk.index}, {"input_id", chunk.input_id}, {"data", chunk.data},
               {"final", chunk.final}, {"reset", chunk.reset},       {"version", chunk.version},
               {"paused", chunk.paused}};
}

Value to_value(const ChunkInfo& chunk) {
    return Map{{"index", chunk.index}, {"episode", chunk.episode}, {"step", chunk.step},
               {"reset", chunk.reset}, {"version", chunk.version}};
}

Value to_value(const Tick& tick) {
    return Map{{"action", List(tick.action.begin(), tick.action.end())},
               {"starved", tick.starved},
               {"connected", tick.connected},
               {"step", tick.step},
               {"reason", tick.starved ? Value(std::string(tick.reason)) : nullptr},
               {"chunk", tick.chunk ? to_value(*tick.chunk) : nullptr},
               {"error", tick.error ? to_value(*tick.error) : nullptr}};
}

Value to_value(const Counters& all) {
    return Map{{"ticks", all.ticks},   {"starved", all.starved}, {"skipped", all.skipped},
               {"chunks", all.chunks}, {"stale", all.stale},     {"state_losses", all.state_losses}};
}

class Driver {
public:
    Value answer(const Value& command) {
        cost_ = nullptr;
        try {
            const Value value = run(command["verb"].text(), command["value"], command["options"]);
            return Map{{"value", value}, {"cost", cost_}};
        } catch (const Error& error) {
            return Map{{"error", to_value(error)}};
        }
    }

private:
    Value run(const std::string& verb, const Value& value, const Value& options) {
        if (verb == "connect") {
            const bool insecure = options["insecure"].as<bool>();
            client_.emplace(value.text(), ClientOptions{options["key"].text(), insecure,
                                                        options["timeout_s"].number()});
        } else if (verb == "open") {
            session_.emplace(client_->open(read_options<SessionOptions>(options)));
            return session_->id();
        } else if (verb == "control") {
            loop_.emplace(client_->control(value, read_options<ControlOptions>(options)));
            return loop_->rate();
        } else if (verb == "step") {
            return to_value(session_->step(value));
        } else if (verb == "send") {
            return session_->send(value);
        } else if (verb == "next_chunk") {
            return to_value(session_->next_chunk());
        } else if (verb == "worker") {
            return session_->worker();
        } else if (verb == "dropped_chunks") {
            return session_->dropped_chunks();
        } else if (verb == "freeze") {
            probes::freeze(value.as<bool>());
        } else {
            return run_loop(verb, value);
        }
        return nullptr;
    }

    Value run_loop(const std::string& verb, const Value& value) {
        Tick tick;
        if (verb == "tick") {
            measure([&] { tick = loop_->tick(value); });
            return to_value(tick);
        } else if (verb == "prime") {
            measure([&] { loop_->prime(value); });
        } else if (verb == "reset") {
            measure([&] { loop_->reset(); });
        } else if (verb == "clear") {
            measure([&] { loop_->clear(); });
        } else if (verb == "close") {
            loop_->close();
        } else if (verb == "race") {  // breaks the rule of one thread at a time
            std::thread other([&] { loop_->tick(value); });
            loop_->tick(value);
            other.join();
        }
        return Map{{"id", loop_->id()},
                   {"worker", loop_->worker()},
                   {"counters", to_value(loop_->counters())}};
    }

    template <class Call>
    void measure(Call call) {
        probes::allocations = probes::locks = 0;
        call();
        const int allocations = probes::allocations, locks = probes::locks;
        cost_ = Map{{"allocations", allocations}, {"locks", locks}};
    }

    std::optional<Client> client_;
    std::optional<Session> session_;
    std::optional<ControlLoop> loop_;
    Value cost_;
};

}  // namespace

int main() {
    Driver driver;
    while (const auto command = read_command()) write_answer(driver.answer(*command));
}
