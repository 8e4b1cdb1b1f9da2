// Gives the thread pool jobs of every kind, with plain memory that only the pool's own ordering protects.
#include <chrono>
#include <cstdio>
#include <random>

#include "runtime/thread_pool.h"

using namespace lightshard;

// Longer than a thread spins, so that it goes to sleep.
void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

int main() {
  std::mt19937 random(0);
  for (int round = 0; round < 24; ++round) {
    ThreadPool pool(1 + round % 6);
    std::vector<Index> by_thread(pool.size());
    Index given = 0;
    // Some pools are stopped before their threads have started.
    for (int job = 0; job < (round % 5 ? 200 : 0); ++job) {
      const Index items = random() % (job % 3 ? 8 : 200), slow_item = random() % 64;
      std::vector<int> visits(items);
      pool.for_each(items, INT64_MAX, [&](Index item, int thread) {
        if (item == slow_item) dawdle();
        ++visits[item];
        ++by_thread[thread];
      });
      given += items;
      for (int count : visits) {
        if (count != 1) return std::printf("an item ran %d times\n", count), 1;
      }
      if (random() % 16 == 0) dawdle();
    }
    for (Index count : by_thread) given -= count;
    if (given != 0) return std::printf("two threads had one number\n"), 1;
  }
}
