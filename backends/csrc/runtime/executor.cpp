#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/levels.h"

namespace lightshard {
namespace {

const Kernels& kernels_of(const std::string& name) {
  for (const Level& level : available_levels()) {
    if (level.name == name) return *level.kernels;
  }
  throw std::invalid_argument("this processor has no level " + name);
}

template <class Op>
Op read_op(const Index* words, Index count) {
  Op op;
  require(count * sizeof(Index) >= sizeof op, "an op is cut short");
  std::memcpy(&op, words, sizeof op);
  return op;
}

template <class Op>
void run_plain(Context& context, const Index* words, Index count) {
  require(count * sizeof(Index) == sizeof(Op), "an op has the wrong length");
  run(context, read_op<Op>(words, count));
}

template <class Op, class Count>
void run_with_panels(Context& context, const Index* words, Index count, Count count_panels) {
  const Op op = read_op<Op>(words, count);
  require(count * sizeof(Index) == sizeof op + count_panels(op) * sizeof(Panels), "an op has the wrong length");
  run(context, op, reinterpret_cast<const Panels*>(words + sizeof op / sizeof(Index)));
}

void run_op(Context& context, OpCode code, const Index* words, Index count) {
  switch (code) {
    case OpCode::Pack:
      return run_plain<Pack>(context, words, count);
    case OpCode::Embed:
      return run_plain<Embed>(context, words, count);
    case OpCode::TakeRows:
      return run_plain<TakeRows>(context, words, count);
    case OpCode::AddNorm:
      return run_plain<AddNorm>(context, words, count);
    case OpCode::Linear:
      return run_with_panels<Linear>(context, words, count, [](auto& op) { return op.parts; });
    case OpCode::MixExperts:
      return run_with_panels<MixExperts>(context, words, count, [](auto& op) { return 3 * op.router_logits.width; });
    case OpCode::AddGated:
      return run_plain<AddGated>(context, words, count);
    case OpCode::AddLowRank:
      return run_plain<AddLowRank>(context, words, count);
    case OpCode::Activate:
      return run_plain<Activate>(context, words, count);
    case OpCode::Scale:
      return run_plain<Scale>(context, words, count);
    case OpCode::RopeStore:
      return run_plain<RopeStore>(context, words, count);
    case OpCode::Attend:
      return run_plain<Attend>(context, words, count);
    case OpCode::Sample:
      return run_plain<Sample>(context, words, count);
    case OpCode::Collective:
      return run_plain<Collective>(context, words, count);
  }
  throw std::invalid_argument("an op has an unknown code");
}

// `body(item)` gives the amount that it did, which is the same for every item.
template <class Body>
double best_rate(ThreadPool& pool, Index items, const Body& body) {
  constexpr int kTrials = 12;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::atomic<double> amount{0};
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(items, INT64_MAX, [&](Index item, int) { amount = body(item); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount * items / seconds.count());
  }
  return best;
}

}  // namespace

Executor::Executor(const std::string& level, int threads) : context_(kernels_of(level), std::max(threads, 1)) {}

void Executor::run(const Index* words, Index count) {
  std::lock_guard lock(mutex_);
  for (const Index* end = words + count; words < end; words += 2 + words[1]) {
    require(end - words >= 2 && words[1] >= 0 && words[1] <= end - words - 2, "a program is cut short");
    run_op(context_, static_cast<OpCode>(words[0]), words + 2, words[1]);
  }
}

double Executor::measure_reading(const Byte* data, Index bytes) {
  constexpr Index kPiece = 1 << 20;
  std::lock_guard lock(mutex_);
  return best_rate(context_.pool, bytes / kPiece, [&](Index piece) {
    context_.kernels.read_through(data + piece * kPiece, kPiece);
    return kPiece;
  });
}

double Executor::measure_arithmetic(const std::string& type) {
  const Kernels& kernels = context_.kernels;
  const auto spin = type == "int8"       ? kernels.spin_int8
                    : type == "int16"    ? kernels.spin_int16
                    : type == "bfloat16" ? kernels.spin_bfloat16
                                         : kernels.spin_float32;
  std::lock_guard lock(mutex_);
  return spin ? best_rate(context_.pool, 64 * context_.pool.size(), [&](Index) { return spin(40000); }) : 0;
}

}  // namespace lightshard
