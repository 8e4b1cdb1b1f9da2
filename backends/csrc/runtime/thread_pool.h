#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "formats.h"

namespace lightshard {

// Each thread claims items in order from a share of its own, and then from the others' shares. A job is over when its
// items are, so a worker that is asleep or has lost its core between items holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls `body(item, thread)`, which must not throw, for each item. The caller is thread 0, and works alone if `work`,
  // roughly the number of values touched, would not repay a hand-over.
  template <class Body>
  void for_each(Index items, Index work, const Body& body) {
    if (items < 2 || work < kLeastSharedWork || size() == 1) {
      for (Index item = 0; item < items; ++item) body(item, 0);
      return;
    }
    share_out(items, &body,
              [](const void* erased, Index item, int thread) { (*static_cast<const Body*>(erased))(item, thread); });
  }

 private:
  using Call = void (*)(const void* body, Index item, int thread);
  static constexpr Index kLeastSharedWork = 1 << 16;
  static constexpr int kApart = 2 * kCacheLine;

  struct alignas(kApart) Share {
    std::atomic<std::uint64_t> range{0};  // the end in the upper half, the next item in the lower
  };

  void share_out(Index items, const void* body, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kApart) std::atomic<std::uint64_t> jobs_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(kApart) std::atomic<Index> unfinished_{0};
  alignas(kApart) std::atomic<int> sleepers_{0};
  std::atomic<bool> caller_sleeps_{false};
  std::mutex mutex_;
  std::condition_variable job_posted_, job_done_;
};

}  // namespace lightshard
