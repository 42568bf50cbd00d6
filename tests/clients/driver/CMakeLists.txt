# A user's project: it finds the installed client, and builds the example and the tests' driver.
cmake_minimum_required(VERSION 3.21)
project(driver LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
# Warnings are hidden in system headers, which an imported target's would otherwise be.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)

add_executable(my_robot ../../../clients/cpp/examples/pendulum.cpp)
set_target_properties(my_robot PROPERTIES OUTPUT_NAME pendulum)
include(${CMAKE_BINARY_DIR}/manual.cmake)

add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE tempoact::tempoact)
target_include_directories(driver PRIVATE ${CMAKE_BINARY_DIR})
target_compile_definitions(driver PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(driver PRIVATE -fsanitize=thread -g1)
target_link_options(driver PRIVATE -fsanitize=thread -Wl,--wrap=pthread_mutex_lock)
