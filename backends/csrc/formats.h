// How weights are laid out in memory.
//
// A matrix is cut into panels: strips of as many outputs as two SIMD vectors have 32-bit lanes. Each output owns a
// lane, so a matmul needs no sum across lanes, and a panel is read once from start to end. Along the inputs, a panel is
// a run of blocks of 32.
#pragma once

#include <cstdint>

#include "code_tables.h"

namespace lightshard {

using Index = std::int64_t;
using Byte = std::uint8_t;

constexpr int kBlock = 32;
constexpr int kBlocksPerGroup = 8;
constexpr int kCacheLine = 64;

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return divide_up(value, multiple) * multiple; }

// The orders of both enums are repeated in `tgi_backends.ops.cpu`.
// clang-format off
enum class Format : Index {
  F32, F16, BF16,
  Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K,
  Int4G32, Int4G64, Int4G128, Int8G32, Int8G128, Fp8G32, Fp8G128,
  Nf4G64, Fp4G64, Mxfp4G32, Iq4G32,
  Int16,  // no file's: 16-bit floats, rounded as they are packed (see `kernels/shorts.h`)
  Count
};
// clang-format on
enum class CacheFormat : Index { F32, F16, Int8, E4M3, E5M2, Int16 };

// A quantised weight is `scale * (q - zero) + minimum`, with q unsigned.
//
// A block holds its scales, then its minima, then `bits` words for each lane of the first vector, then of the second.
// Eight bits: word j has weights 4j to 4j + 3. Fewer: word j has those in its low nibbles and the weights 16 further on
// in its high ones, and the words after the fourth gather the upper bits.
struct Layout {
  int bits;
  int zero = 0;
  bool has_minimum = false;
  // GGUF's K-quants: scales and minima are bytes, times float16 factors in a header before every eight blocks.
  // Otherwise they are float16.
  bool grouped = false;
  int scales_per_block = 1;
  // In the formats that are not GGUF's, this many blocks share a header: float32 scales, then with `has_minimum`
  // float16 zero points. Their minimum is `-scale * zero point`.
  int span = 0;
  bool tiny_floats = false;  // FP8 weights; see `kernels/tiny_floats.h`
  // With a table, the stored bits are an index into it, and q is the rounded value that is found there.
  Table table = Table::None;

  constexpr bool quantised() const { return bits <= 8; }
  constexpr bool integers() const { return quantised() && !tiny_floats; }
  constexpr bool looks_up() const { return table != Table::None; }
  constexpr int dot_bits() const { return looks_up() ? code_table(table).bits : bits; }
  constexpr int factors() const { return has_minimum ? 2 : 1; }
  constexpr int blocks_per_head() const { return span ? span : kBlocksPerGroup; }

  // Sizes in bytes for one output. "Head" here is the header that several blocks share.
  constexpr int head_bytes() const { return span ? 2 + 2 * factors() : grouped ? 2 * factors() : 0; }
  constexpr int scale_bytes() const { return !quantised() || span ? 0 : grouped ? 2 : 2 * factors(); }
  constexpr int block_bytes() const { return scale_bytes() + kBlock * bits / 8; }
  constexpr Index block_start(Index block) const {
    return block * block_bytes() + (block / blocks_per_head() + 1) * head_bytes();
  }
  constexpr Index head_start(Index block) const { return bytes(block - block % blocks_per_head()); }
  constexpr Index bytes(Index blocks) const {
    return blocks * block_bytes() + divide_up(blocks, blocks_per_head()) * head_bytes();
  }
};

constexpr Layout integer_groups(int bits, int size) {
  return {bits, bits == 8 ? 128 : 0, true, false, 1, size / kBlock};
}
constexpr Layout tiny_float_groups(int size) { return {8, 0, false, false, 1, size / kBlock, true}; }
constexpr Layout table_groups(Table table, int size) {
  return {4, 1 << (code_table(table).bits - 1), false, false, 1, size / kBlock, false, table};
}

constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::F32:
      return {32};
    case Format::Q8_0:
      return {8, 128};
    case Format::Q4_0:
      return {4, 8};
    case Format::Q4_1:
      return {4, 0, true};
    case Format::Q5_0:
      return {5, 16};
    case Format::Q5_1:
      return {5, 0, true};
    case Format::Q4_K:
      return {4, 0, true, true};
    case Format::Q5_K:
      return {5, 0, true, true};
    case Format::Q6_K:
      return {6, 32, false, true, 2};
    case Format::Int4G32:
      return integer_groups(4, 32);
    case Format::Int4G64:
      return integer_groups(4, 64);
    case Format::Int4G128:
      return integer_groups(4, 128);
    case Format::Int8G32:
      return integer_groups(8, 32);
    case Format::Int8G128:
      return integer_groups(8, 128);
    case Format::Fp8G32:
      return tiny_float_groups(32);
    case Format::Fp8G128:
      return tiny_float_groups(128);
    case Format::Nf4G64:
      return table_groups(Table::NF4, 64);
    case Format::Fp4G64:
      return table_groups(Table::FP4, 64);
    case Format::Mxfp4G32:
      return table_groups(Table::MXFP4, 32);
    case Format::Iq4G32:
      return table_groups(Table::IQ4, 32);
    case Format::Int16:
      return {16, 0, false, false, 1, 4};
    default:
      return {16};
  }
}

}  // namespace lightshard
