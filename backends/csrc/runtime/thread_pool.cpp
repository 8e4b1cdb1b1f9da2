#include "runtime/thread_pool.h"

#include "runtime/spin.h"

namespace lightshard {
namespace {

// Long enough to bridge the gaps within a forward pass.
constexpr std::chrono::microseconds kPatience{300};

bool has_items(std::uint64_t range) { return (range & 0xFFFFFFFF) < range >> 32; }

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++jobs_;
  }
  job_posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::share_out(Index items, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(items, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const std::uint64_t begin = items * thread / size(), end = items * (thread + 1) / size();
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++jobs_;
  if (sleepers_ > 0) {
    std::unique_lock lock(mutex_);
    sleepers_ = 0;
    lock.unlock();
    job_posted_.notify_all();
  }
  drain(0);

  const auto done = [this] { return unfinished_ == 0; };
  if (spin_until(kPatience, done)) return;
  // A worker may have lost its core in the middle of an item. Sleeping offers it the caller's core.
  std::unique_lock lock(mutex_);
  caller_sleeps_ = true;
  job_done_.wait(lock, done);
  caller_sleeps_ = false;
}

// A claimed item keeps its job from ending, so the job is read only after a claim.
void ThreadPool::drain(int thread) {
  Index finished = 0;
  for (int turn = 0; turn < size(); ++turn) {
    std::atomic<std::uint64_t>& range = shares_[(thread + turn) % size()].range;
    while (has_items(range.load(std::memory_order_relaxed))) {
      const std::uint64_t claim = range.fetch_add(1, std::memory_order_acquire);
      if (!has_items(claim)) break;
      call_(body_, claim & 0xFFFFFFFF, thread);
      ++finished;
    }
  }
  if (finished > 0 && (unfinished_ -= finished) == 0 && caller_sleeps_) {
    std::lock_guard lock(mutex_);
    job_done_.notify_one();
  }
}

void ThreadPool::serve(int thread) {
  std::uint64_t seen = 0;
  const auto posted = [&] { return jobs_ != seen; };
  for (;;) {
    if (!spin_until(kPatience, posted)) {
      std::unique_lock lock(mutex_);
      while (!posted()) {
        ++sleepers_;
        if (!posted()) job_posted_.wait(lock);
      }
    }
    seen = jobs_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace lightshard
