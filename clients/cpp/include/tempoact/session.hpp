// A session that takes steps, or streams chunks.
#pragma once

#include "tempoact/detail/opening.hpp"

namespace tempoact {

/// Use it from one thread at a time. Its destructor closes it.
class Session {
public:
    Session(Session&&) = default;
    ~Session() { close(); }

    const std::string& id() const { return remote_->id; }

    /// Items a second.
    double rate() const {
        return connection_->call([&] { return remote_->assigned->rate; });
    }

    std::string worker() const {
        return connection_->call([&] { return remote_->assigned->worker; });
    }

    /// The chunks that `latest` delivery has dropped because nobody took them.
    std::int64_t dropped_chunks() const {
        return connection_->call([&] { return remote_->dropped_chunks; });
    }

    /// Makes one chunk from this input, and waits for it. This ends any streaming.
    /// After `timeout` the input still applies. After `busy` it was not sent.
    Chunk step(Value input) {
        const double deadline = connection_->deadline();
        const auto has_room = [&] { return remote_->ended || remote_->can_queue_step(); };
        if (!connection_->wait_until(deadline, has_room)) {
            throw Error("busy",
                        "the step was not sent: too many earlier ones are unanswered, or their "
                        "chunks unread");
        }
        const std::int64_t id = submit("step", std::move(input));
        return await_chunk(deadline, [id](std::int64_t input_id) { return input_id == id; });
    }

    /// Streams: the input applies to every chunk until it is replaced. Returns its id at once.
    std::int64_t send(Value input) { return submit("hold", std::move(input)); }

    /// Ends streaming.
    void pause() { submit("pause", nullptr); }

    /// Waits for the next streamed chunk. If a streamed input was refused, this throws that once.
    Chunk next_chunk() {
        connection_->call([&] { remote_->report(/*hungry=*/remote_->chunks.empty()); });
        Chunk chunk = await_chunk(connection_->deadline(), [](std::int64_t) { return true; });
        connection_->call([&] { remote_->report(); });
        return chunk;
    }

    /// It does not wait for the server.
    void close() {
        if (connection_) connection_->call([&] { remote_->close(); });
    }

private:
    friend class Client;

    Session(std::shared_ptr<detail::Connection> connection, const SessionOptions& options)
        : connection_(std::move(connection)) {
        detail::Spec spec = detail::make_spec(options, Priority::normal);
        spec.is_lossless = options.delivery == Delivery::lossless;
        spec.fields.emplace("delivery", spec.is_lossless ? "lossless" : "latest");
        remote_ = detail::open_session(*connection_, spec);
    }

    std::int64_t submit(const char* mode, Value input) {
        const detail::Payload payload(std::move(input));
        return connection_->call([&] { return remote_->submit(mode, payload); });
    }

    template <class Filter>
    Chunk await_chunk(double deadline, Filter is_wanted) {
        const auto take = [&](auto& answers) {
            std::optional<std::decay_t<decltype(answers.front())>> taken;
            const auto found = std::find_if(answers.begin(), answers.end(), [&](const auto& each) {
                return is_wanted(each.input_id);
            });
            if (found != answers.end()) {
                taken = std::move(*found);
                answers.erase(found);
            }
            return taken;
        };
        std::optional<Chunk> chunk;
        connection_->wait(deadline, [&] {
            if (const auto refusal = take(remote_->refusals)) throw refusal->error;
            if (!(chunk = take(remote_->chunks))) remote_->check_open();
            return chunk.has_value();
        });
        return std::move(*chunk);
    }

    std::shared_ptr<detail::Connection> connection_;
    std::shared_ptr<detail::Remote> remote_;
};

}  // namespace tempoact
