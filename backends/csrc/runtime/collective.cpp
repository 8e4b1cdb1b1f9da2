// All-reduce and all-gather among the ranks of one host, through a file that they all map.
//
// The file starts as zeros. It holds a header for each rank, then two buffers. They are used in turn, so a rank can
// write its next piece while a slower one still reads the last.
#include <algorithm>

#include "runtime/context.h"
#include "runtime/spin.h"

#ifdef __linux__
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace lightshard {
namespace {

struct alignas(2 * kCacheLine) Header {
  std::atomic<std::uint32_t> pieces_written, sleepers;
};
static_assert(sizeof(Header) == 128, "peers.py reads the headers too");

// A rank holds a lock on its own byte of the file for as long as it lives.
bool is_alive(const Collective& op, Index rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return fcntl(op.file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

void wait_for(const Collective& op, Index rank, std::uint32_t piece) {
  Header& peer = reinterpret_cast<Header*>(op.shared)[rank];
  const auto arrived = [&] { return peer.pieces_written != piece - 1; };
  if (spin_until(std::chrono::milliseconds(2), arrived)) return;
  const timespec between_checks{0, 250'000'000};
  while (!arrived()) {
    if (!is_alive(op, rank) && !arrived()) throw std::runtime_error("shard " + std::to_string(rank) + " has ended");
    ++peer.sleepers;
    syscall(SYS_futex, &peer.pieces_written, FUTEX_WAIT, piece - 1, &between_checks);
    --peer.sleepers;
  }
}

void publish_and_wait(const Collective& op, Header& own) {
  const std::uint32_t piece = ++own.pieces_written;
  if (own.sleepers > 0) syscall(SYS_futex, &own.pieces_written, FUTEX_WAKE, INT32_MAX);
  for (Index rank = 0; rank < op.ranks; ++rank) wait_for(op, rank, piece);
}

}  // namespace

// A shared row holds every rank's columns side by side.
void run(Context& context, const Collective& op) {
  auto* headers = reinterpret_cast<Header*>(op.shared);
  const Index capacity = (op.shared_bytes - op.ranks * sizeof(Header)) / (2 * sizeof(float));
  const Index width = op.out.width, stride = op.sums ? op.ranks * width : width;
  const Index column = op.sums ? op.rank * width : op.first_column;
  const Index rows_per_piece = capacity / std::max<Index>(stride, 1);
  require(rows_per_piece > 0 && column + op.x.width <= stride, "a row does not fit the shared memory");
  for (Index first = 0; first < op.out.count; first += rows_per_piece) {
    float* buffer = reinterpret_cast<float*>(headers + op.ranks) + headers[op.rank].pieces_written % 2 * capacity;
    const Rows shared{buffer, std::min(rows_per_piece, op.out.count - first), stride, stride};
    const Index work = shared.count * stride;
    context.pool.for_each(shared.count, work,
                          [&](Index row, int) { std::copy_n(op.x[first + row], op.x.width, shared[row] + column); });
    publish_and_wait(op, headers[op.rank]);
    // In the same order on every rank, so that all get the same bits.
    context.pool.for_each(shared.count, work, [&](Index row, int) {
      std::copy_n(shared[row], width, op.out[first + row]);
      for (Index next = width; next < stride; next += width) {
        context.kernels.add_scaled(shared[row] + next, 1, width, op.out[first + row]);
      }
    });
  }
}

}  // namespace lightshard
#else
void lightshard::run(Context&, const Collective&) { throw std::runtime_error("shards share memory only on Linux"); }
#endif
