#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace lightshard {

struct Level {
  std::string name;
  const Kernels* kernels;
};

// The instruction sets that this processor runs, best first.
std::vector<Level> available_levels();

}  // namespace lightshard
