#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "runtime/thread_pool.h"

namespace lightshard {

// Memory that is kept from op to op. Growing it loses its contents.
class Scratch {
 public:
  template <class T = float>
  T* reserve(Index count) {
    const Index lines = divide_up(count * sizeof(T), kCacheLine);
    if (lines > capacity_) {
      lines_.reset(new Line[lines + lines / 4]);
      capacity_ = lines + lines / 4;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    Byte bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  Index capacity_ = 0;
};

struct PerThread {
  float* data;
  Index stride;

  float* operator[](int thread) const { return data + thread * stride; }
};

// What an op needs in order to run.
struct Context {
  const Kernels& kernels;
  ThreadPool pool;
  Scratch thread_scratch, prepared_inputs, expert_rows;

  Context(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  PerThread per_thread(Index floats) {
    // A page apart, or one core's prefetcher would take lines from the next.
    const Index stride = round_up(floats, 1024) + 1024;
    return {thread_scratch.reserve(stride * pool.size()), stride};
  }

  Index panel_width() const { return 2 * kernels.lanes; }
  Index panel_bytes(Format format, Index inputs) const {
    return panel_width() * layout_of(format).bytes(divide_up(inputs, kBlock));
  }
  Index outputs_per_panel(const Panels& panels) const {
    return panels.ending == Ending::GatedPair ? kernels.lanes : panel_width();
  }
};

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// out = x @ panels.T, into the panels' own columns of `out`.
struct Matmul {
  Rows x;
  Panels panels;
  Rows out;
};

// Runs the matmuls as one job, or as two if some multiply by the result of others (`GatedByOut`).
void multiply(Context& context, const std::vector<Matmul>& matmuls, Precision precision);

void run(Context& context, const Pack& op);
void run(Context& context, const Embed& op);
void run(Context& context, const TakeRows& op);
void run(Context& context, const AddNorm& op);
void run(Context& context, const Linear& op, const Panels* parts);
void run(Context& context, const MixExperts& op, const Panels* experts);
void run(Context& context, const AddGated& op);
void run(Context& context, const AddLowRank& op);
void run(Context& context, const Activate& op);
void run(Context& context, const Scale& op);
void run(Context& context, const RopeStore& op);
void run(Context& context, const Attend& op);
void run(Context& context, const Sample& op);
void run(Context& context, const Collective& op);

}  // namespace lightshard
