# Configures only where the driver could be built and run. It compiles none of the client's code.
cmake_minimum_required(VERSION 3.21)
project(probe LANGUAGES CXX)

include(../../../clients/cpp/cmake/tempoact-dependencies.cmake)
file(WRITE ${CMAKE_BINARY_DIR}/probe.cpp [[
#include <msgpack.hpp>
#include <zmq.hpp>
int main() { zmq::context_t context; }
]])
set(CMAKE_CXX_STANDARD 17)
# An older sanitiser links, and then fails to start on a newer kernel.
string(APPEND CMAKE_CXX_FLAGS " -fsanitize=thread")
try_run(status built ${CMAKE_BINARY_DIR} ${CMAKE_BINARY_DIR}/probe.cpp
    LINK_LIBRARIES tempoact::dependencies)
if(NOT built OR NOT status EQUAL 0)
    message(FATAL_ERROR "a program with ZeroMQ, msgpack and the thread sanitiser does not run")
endif()
