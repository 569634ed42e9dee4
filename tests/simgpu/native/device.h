// Registers the simulated device with torch as `cuda`: its guard, its events, its hooks and its random generators.
#pragma once

#include <ATen/core/Generator.h>

namespace sim {

const at::Generator& default_generator(int device);

// Moves the generator on, as a launch does on CUDA, and returns a seed for that launch.
uint64_t draw_seed(at::Generator generator);

}  // namespace sim
