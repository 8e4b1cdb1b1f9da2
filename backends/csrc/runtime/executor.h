#pragma once

#include <mutex>
#include <string>

#include "runtime/context.h"

namespace lightshard {

// Runs recorded programs with one instruction set's kernels, on threads of its own.
class Executor {
 public:
  Executor(const std::string& level, int threads);

  void run(const Index* words, Index count);

  int lanes() const { return context_.kernels.lanes; }

  // The best rates seen in a short trial, per second. Zero for a dot product that the instruction set lacks.
  double measure_reading(const Byte* data, Index bytes);
  double measure_arithmetic(const std::string& type);

 private:
  Context context_;
  std::mutex mutex_;
};

}  // namespace lightshard
