#pragma once

#include <chrono>
#include <thread>

namespace lightshard {

// Polls `ready` for up to `patience`, and says whether it came true. After a moment, other threads get the core first.
template <class Ready>
bool spin_until(std::chrono::microseconds patience, Ready ready) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kKeepCore{30};
  if (ready()) return true;
  for (const auto start = Clock::now();;) {
    for (int poll = 0; poll < 64; ++poll) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
      if (ready()) return true;
    }
    const auto waited = Clock::now() - start;
    if (waited > patience) return false;
    if (waited > kKeepCore) std::this_thread::yield();
  }
}

}  // namespace lightshard
