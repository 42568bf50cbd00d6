// The result of one step of a model.
#pragma once

#include <cstdint>
#include <string>

#include "tempoact/value.hpp"

namespace tempoact {

struct Chunk {
    std::int64_t index = 0;     ///< counts the session's chunks, without gaps
    std::int64_t input_id = 0;  ///< of the input that it applied
    std::int64_t items = 0;     ///< its frames or actions
    Value data;                 ///< the model's output
    bool final = false;         ///< the model has ended the session
    std::string version;        ///< of the model that made it
    /// "snapshot", "reopen" or "rebuilt" if the state went back before this chunk, and else empty.
    std::string reset;
    double queue_s = 0;
    double compute_s = 0;
    std::int64_t batch_size = 0;
    bool paused = false;  ///< the model has ended its turn, and so used up that input
};

}  // namespace tempoact
