// Counts what a thread allocates, frees and locks, and can stop the client's I/O thread.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace probes {

inline thread_local int allocations = 0;  // frees count too
inline thread_local int locks = 0;
inline std::atomic<bool> should_freeze = false;
inline std::atomic<bool> is_frozen = false;
inline const std::thread::id main_thread = std::this_thread::get_id();

inline void wait_while(const std::atomic<bool>& flag, bool value) {
    while (flag == value) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

/// Returns once the I/O thread has stopped, with the connection's lock in its hand, or gone on.
inline void freeze(bool wanted) {
    should_freeze = wanted;
    wait_while(is_frozen, !wanted);
}

}  // namespace probes

extern "C" {

// The sanitiser replaces malloc and operator new, and calls these two from all their forms.
void __sanitizer_malloc_hook(const volatile void*, std::size_t) { ++probes::allocations; }
void __sanitizer_free_hook(const volatile void*) { ++probes::allocations; }

// These are not built with the sanitiser, so it cannot see how libzmq's own threads synchronise.
const char* __tsan_default_suppressions() {
    return "called_from_lib:libzmq.so\ncalled_from_lib:libsodium.so";
}

int __real_pthread_mutex_lock(pthread_mutex_t*);

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
    ++probes::locks;
    const int result = __real_pthread_mutex_lock(mutex);
    if (probes::should_freeze && std::this_thread::get_id() != probes::main_thread) {
        probes::is_frozen = true;
        probes::wait_while(probes::should_freeze, true);
        probes::is_frozen = false;
    }
    return result;
}
}
