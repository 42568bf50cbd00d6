# Found by their files, because msgpack's own package has had three names and may ask for Boost.
if(NOT TARGET tempoact::dependencies)
    find_package(Threads REQUIRED)
    find_library(TEMPOACT_ZMQ_LIBRARY zmq REQUIRED)
    find_path(TEMPOACT_ZMQ_INCLUDE zmq.h REQUIRED)
    find_path(TEMPOACT_CPPZMQ_INCLUDE zmq.hpp REQUIRED)
    find_path(TEMPOACT_MSGPACK_INCLUDE msgpack.hpp REQUIRED)

    add_library(tempoact::dependencies INTERFACE IMPORTED GLOBAL)
    target_include_directories(tempoact::dependencies INTERFACE
        ${TEMPOACT_ZMQ_INCLUDE} ${TEMPOACT_CPPZMQ_INCLUDE} ${TEMPOACT_MSGPACK_INCLUDE})
    target_compile_definitions(tempoact::dependencies INTERFACE MSGPACK_NO_BOOST)
    target_link_libraries(tempoact::dependencies INTERFACE ${TEMPOACT_ZMQ_LIBRARY} Threads::Threads)
endif()
