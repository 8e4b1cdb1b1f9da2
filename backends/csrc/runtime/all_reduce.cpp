// Sums rows over the ranks of one host, through memory that they share.
//
// The memory starts as zeros but for the process ids. It holds a header for each rank, then two buffers for each. They
// are used in turn, so a rank can write its next piece while a slower one still reads the last.
#include <signal.h>

#include <algorithm>
#include <cerrno>

#include "runtime/context.h"
#include "runtime/spin.h"

namespace lightshard {
namespace {

struct alignas(2 * kCacheLine) Header {
  std::int64_t process;
  std::atomic<std::int64_t> pieces_written;
};

void wait_for(const Header& peer, std::int64_t piece) {
  const auto arrived = [&] { return peer.pieces_written.load(std::memory_order_acquire) >= piece; };
  if (spin_until(std::chrono::milliseconds(2), arrived)) return;
  while (!arrived()) {
    const bool gone = peer.process == 0 || (kill(peer.process, 0) != 0 && errno == ESRCH);
    if (gone && !arrived()) throw std::runtime_error("another shard has ended");
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace

void run(Context& context, const AllReduce& op) {
  auto* headers = reinterpret_cast<Header*>(op.shared);
  auto* buffers = reinterpret_cast<float*>(headers + op.ranks);
  const Index capacity = (op.shared_bytes - op.ranks * sizeof(Header)) / (2 * op.ranks * sizeof(float));
  const Index width = op.x.width, rows_per_piece = capacity / std::max<Index>(width, 1);
  require(rows_per_piece > 0, "a row is wider than the shared memory");
  for (Index first = 0; first < op.x.count; first += rows_per_piece) {
    const Index rows = std::min(rows_per_piece, op.x.count - first), work = 4 * rows * width;
    const std::int64_t piece = headers[op.rank].pieces_written.load(std::memory_order_relaxed) + 1;
    const auto row_of = [&](Index rank, Index row) {
      return buffers + (2 * rank + piece % 2) * capacity + row * width;
    };
    context.pool.for_each(rows, work,
                          [&](Index row, int) { std::copy_n(op.x[first + row], width, row_of(op.rank, row)); });
    headers[op.rank].pieces_written.store(piece, std::memory_order_release);
    for (Index rank = 0; rank < op.ranks; ++rank) wait_for(headers[rank], piece);
    // In the same order on every rank, so that all get the same bits.
    context.pool.for_each(rows, work, [&](Index row, int) {
      float* out = op.x[first + row];
      if (op.rank != 0) std::copy_n(row_of(0, row), width, out);
      for (Index rank = 1; rank < op.ranks; ++rank) context.kernels.add_scaled(row_of(rank, row), 1, width, out);
    });
  }
}

}  // namespace lightshard
