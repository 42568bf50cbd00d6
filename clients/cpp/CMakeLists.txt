cmake_minimum_required(VERSION 3.21)
project(tempoact LANGUAGES CXX)

option(TEMPOACT_EXAMPLES "Build the example" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
include(cmake/tempoact-dependencies.cmake)

add_library(tempoact INTERFACE)
add_library(tempoact::tempoact ALIAS tempoact)
target_compile_features(tempoact INTERFACE cxx_std_17)
target_include_directories(tempoact INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tempoact INTERFACE tempoact::dependencies)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/tempoact)
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY cmake/ DESTINATION ${package_folder})
install(TARGETS tempoact EXPORT tempoact-targets)
install(EXPORT tempoact-targets NAMESPACE tempoact:: DESTINATION ${package_folder})

if(TEMPOACT_EXAMPLES)
    add_executable(pendulum examples/pendulum.cpp)
    target_link_libraries(pendulum PRIVATE tempoact::tempoact)
endif()
