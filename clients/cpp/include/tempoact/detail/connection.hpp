// One client's socket and I/O thread, and the way in which other threads wait for it.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "tempoact/detail/dialler.hpp"
#include "tempoact/detail/socket.hpp"

namespace tempoact::detail {

inline constexpr double link_down_s = 3 * beat_s;  // of silence

/// Something that the I/O thread runs in each of its turns.
class Task {
public:
    virtual ~Task() = default;
    /// Returns when it wants the next turn.
    virtual double poll(double now) = 0;
};

class Connection {
public:
    Connection(const std::string& address, const ClientOptions& options)
        : address_(address), options_(options), socket_(address, options) {
        // The thread inherits this mask, so the program's signals go to its own threads.
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        thread_ = std::thread([this] { serve(); });
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
    }

    ~Connection() {
        if (call([&] { return dialler.limits && is_answering(); })) {
            call([&] { dialler.leave(); });
            wait_until(now_s() + goodbye_s, [&] { return dialler.has_left || !is_answering(); });
        }
        call([&] { is_stopping_ = true; });
        thread_.join();
    }

    // Use these, and the sessions, only inside `call` and `wait`.
    Dialler dialler;
    std::vector<Task*> tasks;

    /// Runs `action` between two turns of the I/O thread, and has the next one start at once.
    template <class Action>
    std::invoke_result_t<Action> call(Action action) {
        const std::lock_guard lock(mutex_);
        socket_.wake();
        return action();
    }

    /// Has the next turn start at once. It takes no lock.
    void wake() noexcept { socket_.wake(); }

    double deadline() const { return now_s() + options_.timeout_s; }

    /// Tries `is_done` after each turn, and returns false once the deadline has passed.
    template <class Condition>
    bool wait_until(double deadline, Condition is_done) {
        std::unique_lock lock(mutex_);
        for (; !is_done(); turned_.wait_for(lock, slice_until(deadline))) {
            if (now_s() >= deadline) return false;
        }
        return true;
    }

    template <class Condition>
    void wait(double deadline, Condition is_done) {
        if (!wait_until(deadline, is_done)) throw timeout();
    }

    Error timeout() {
        const std::lock_guard lock(mutex_);
        std::string text = "no answer from " + address_ + " in time";
        if (!dialler.limits) {
            text += ": no server is there, or ";
            text += options_.key.empty() ? "it requires a key" : "it does not allow this key";
        } else if (!is_answering()) {
            text += ": the server has fallen silent";
        } else if (dialler.fault) {
            text += std::string(": the last fault was: ") + dialler.fault->what();
        }
        return {"timeout", text};
    }

private:
    static constexpr double goodbye_s = 2;
    static constexpr std::size_t most_packets_in_a_turn = 64;

    static std::chrono::duration<double> slice_until(double deadline) {
        return std::chrono::duration<double>(std::min(deadline - now_s(), 1.0));
    }

    bool is_answering() const { return now_s() < dialler.heard_at + link_down_s; }

    /// Frames are copied to and from the socket outside the lock.
    void serve() {
        while (true) {
            std::vector<Parts> packets = receive();
            std::unique_lock lock(mutex_);
            if (is_stopping_) return;
            const double wake_at = take_turn(std::move(packets), now_s());
            const std::vector<Outgoing> outgoing = dialler.take_outgoing();
            lock.unlock();
            turned_.notify_all();
            for (const Outgoing& packet : outgoing) socket_.send(packet);
            socket_.wait(wake_at - now_s());
        }
    }

    std::vector<Parts> receive() {
        std::vector<Parts> packets;
        while (packets.size() < most_packets_in_a_turn) {
            Parts frames = socket_.receive();
            if (frames.empty()) break;
            packets.push_back(std::move(frames));
        }
        return packets;
    }

    double take_turn(std::vector<Parts> packets, double now) {
        for (Parts& frames : packets) dialler.receive(std::move(frames), now);
        double wake_at = never;
        for (Task* task : tasks) wake_at = std::min(wake_at, task->poll(now));
        return std::min(wake_at, dialler.advance(now));
    }

    const std::string address_;
    const ClientOptions options_;
    Socket socket_;
    std::mutex mutex_;
    std::condition_variable turned_;
    bool is_stopping_ = false;
    std::thread thread_;
};

}  // namespace tempoact::detail
