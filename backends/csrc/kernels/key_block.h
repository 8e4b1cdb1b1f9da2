// A block of cached keys and values, gathered from their slots and widened to floats.
#pragma once

#include "kernels/cache.h"

namespace lightshard::LEVEL {

constexpr int kKeyVectors = kRegisters == 32 ? 4 : 2;
constexpr int kKeys = kKeyVectors * kLanes;

struct KeyBlock {
  Index kv_head;
  Index first, count;  // positions in the sequence
  std::int32_t slots[kKeys];

  // The block from position `start` on, of which only `begin` up to `end` are wanted. The others' slots may hold
  // anything, even a NaN, so a wanted one stands in for them.
  INLINE void locate(Index head, const std::int32_t* table, Index start, Index begin, Index end) {
    kv_head = head, first = start, count = lesser(kKeys, end - start);
    if (start >= begin && count == kKeys) {
      std::memcpy(slots, table + start, sizeof slots);
    } else {
      for (Index key = 0; key < kKeys; ++key) slots[key] = table[greater(lesser(start + key, end - 1), begin)];
    }
  }
};

// To [channels, keys]. Meanwhile fetches the keys of the `next` block.
template <class Head>
void read_keys(const Cache& cache, Index size, const KeyBlock& block, const KeyBlock& next, float* keys) {
  const Head head(cache, block.kv_head, size), next_head(cache, next.kv_head, size);
  constexpr int kFetchedAtOnce = kLanes / 4;
  Index fetched = 0;
  for (Index key = 0; key < block.count; key += kLanes) {
    const std::int32_t* slots = block.slots + key;
    Index channel = 0;
    for (; channel + kLanes <= size; channel += kLanes) {
      if (fetched < next.count) {
        for (int i = 0; i < kFetchedAtOnce; ++i) next_head.prefetch(next.slots[fetched++]);
      }
      F32 square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = head.read(slots[i], channel);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) store(keys + (channel + i) * kKeys + key, square[i]);
    }
    for (int i = 0; channel < size && i < kLanes; ++i) {
      const F32 rest = head.read_rest(slots[i], channel);
      for (Index lane = 0; lane < size - channel; ++lane) keys[(channel + lane) * kKeys + key + i] = rest[lane];
    }
  }
  while (fetched < next.count) next_head.prefetch(next.slots[fetched++]);
}

// Likewise for a latent cache's rotary keys.
template <class Head>
void read_rotary_keys(const Cache& cache, Index size, KeyBlock block, float* keys) {
  block.kv_head = 1;
  read_keys<Head>(cache, size, block, block, keys);
}

// To [keys, channels padded to whole vectors].
template <class Head>
void read_values(const Head head, Index size, const KeyBlock& block, float* values) {
  for (Index key = 0, count = block.count; key < count; ++key) {
    const Index slot = block.slots[key];
    Index channel = 0;
    for (; channel + kLanes <= size; channel += kLanes, values += kLanes) store(values, head.read(slot, channel));
    if (channel < size) store(values, head.read_rest(slot, channel)), values += kLanes;
  }
}

}  // namespace lightshard::LEVEL
