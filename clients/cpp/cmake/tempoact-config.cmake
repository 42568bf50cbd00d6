include(${CMAKE_CURRENT_LIST_DIR}/tempoact-dependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/tempoact-targets.cmake)
