// Repacks a checkpoint's rows into the panels of `formats.h`. Only for Int16 does a weight change its value.
#include <algorithm>
#include <cstring>

#include "runtime/context.h"

namespace lightshard {
namespace {

// Four weights, one in each byte.
using Word = std::uint32_t;
constexpr Word kNibbles = 0x0F0F0F0F, kLowBits = 0x01010101;

Word word_at(const Byte* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

// 32 weights of a row.
struct Block {
  Word words[8];
  const Byte* factors;  // float16: the scale, then the minimum if there is one. Unused if `Layout::span` is set
  Byte small[2];        // K-quants: what the factors multiply
};

Block read_plain_block(const Layout& layout, const Byte* row, Index index) {
  Block block{};
  block.factors = row + layout.block_start(index);
  const Byte *upper = block.factors + layout.scale_bytes(), *lower = upper + (layout.bits == 5 ? 4 : 0);
  for (int j = 0; j < 8; ++j) {
    if (layout.bits == 8) {
      block.words[j] = word_at(lower + 4 * j) ^ 0x80808080;
      continue;
    }
    block.words[j] = word_at(lower + j % 4 * 4) >> (j / 4 * 4) & kNibbles;
    // The multiplication spreads four bits over four bytes.
    if (layout.bits == 5) block.words[j] |= ((word_at(upper) >> 4 * j & 15) * 0x00204081 & kLowBits) << 4;
  }
  return block;
}

Block read_q4k_or_q5k_block(const Layout& layout, const Byte* row, Index index) {
  const int part = index % kBlocksPerGroup;
  Block block{};
  block.factors = row + index / kBlocksPerGroup * (16 + 32 * layout.bits);
  const Byte *scales = block.factors + 4, *upper = scales + 12, *lower = upper + (layout.bits == 5 ? 32 : 0);
  block.small[0] = part < 4 ? scales[part] & 63 : (scales[part + 4] & 15) | scales[part - 4] >> 6 << 4;
  // GGUF subtracts these minima.
  block.small[1] = -(part < 4 ? scales[part + 4] & 63 : scales[part + 4] >> 4 | scales[part] >> 6 << 4);
  for (int j = 0; j < 8; ++j) {
    block.words[j] = word_at(lower + part / 2 * 32 + 4 * j) >> (part % 2 * 4) & kNibbles;
    if (layout.bits == 5) block.words[j] |= (word_at(upper + 4 * j) >> part & kLowBits) << 4;
  }
  return block;
}

Block read_q6k_block(const Byte* row, Index index) {
  const int part = index % kBlocksPerGroup, half = part / 4, quarter = part % 4;
  const Byte *lower = row + index / kBlocksPerGroup * 210, *upper = lower + 128, *scales = upper + 64;
  Block block{{}, scales + 16, {scales[2 * part], scales[2 * part + 1]}};
  for (int j = 0; j < 8; ++j) {
    block.words[j] = (word_at(lower + 64 * half + quarter % 2 * 32 + 4 * j) >> (quarter / 2 * 4) & kNibbles) |
                     (word_at(upper + 32 * half + 4 * j) >> 2 * quarter & 3 * kLowBits) << 4;
  }
  return block;
}

// One output's place in a panel.
struct Lane {
  Byte* panel;
  Index lanes, column;

  Index width() const { return 2 * lanes; }
};

void write_block(const Layout& layout, const Block& block, Index index, const Lane& lane) {
  Byte* start = lane.panel + lane.width() * layout.block_start(index);
  Byte* factors = layout.grouped ? lane.panel + lane.width() * layout.head_start(index) : start;
  for (int i = 0; i < (layout.span ? 0 : layout.factors()); ++i) {
    std::memcpy(factors + 2 * (i * lane.width() + lane.column), block.factors + 2 * i, 2);
  }
  if (layout.grouped) start[lane.column] = block.small[0], start[lane.width() + lane.column] = block.small[1];

  Word packed[8] = {};
  const int upper_bits = layout.bits - 4;
  for (int j = 0; j < 8; ++j) {
    if (layout.bits == 8) {
      packed[j] = block.words[j];
      continue;
    }
    packed[j % 4] |= (block.words[j] & kNibbles) << (j / 4 * 4);
    packed[4 + j * upper_bits / 8] |= (block.words[j] >> 4 & kNibbles) << (j * upper_bits % 8);
  }
  const Index first_word = lane.column < lane.lanes ? lane.column : lane.column + (layout.bits - 1) * lane.lanes;
  Byte* words = start + lane.width() * layout.scale_bytes() + 4 * first_word;
  for (int j = 0; j < layout.bits; ++j) std::memcpy(words + 4 * j * lane.lanes, packed + j, 4);
}

template <int Unit>
void scatter(const Byte* row, Index first_byte, Index end_byte, const Lane& lane) {
  Byte* to = lane.panel + Unit * lane.column;
  const Index width = lane.width();
  Index i = first_byte;
  for (; i + Unit <= end_byte; i += Unit) std::memcpy(to + i * width, row + i, Unit);
  if (i < end_byte) std::memcpy(to + i * width, row + i, end_byte - i);
}

// Copies the scale and zero point that `Layout::span` blocks share. The source row is laid out as a panel of one
// output.
void write_head(const Layout& layout, const Byte* row, Index index, const Lane& lane) {
  const Byte* from = row + layout.head_start(index);
  Byte* head = lane.panel + lane.width() * layout.head_start(index);
  std::memcpy(head + 4 * lane.column, from, 4);
  if (layout.has_minimum) std::memcpy(head + 4 * lane.width() + 2 * lane.column, from + 4, 2);
}

void pack_shorts(const Kernels& kernels, const float* row, Index first, Index end, const Lane& lane) {
  constexpr Layout kLayout = layout_of(Format::Int16);
  constexpr Index kSpan = kLayout.span * kBlock;
  for (; first < end; first += kSpan) {
    Byte shorts[2 * kSpan];
    const Index count = std::min(kSpan, end - first);
    const float scale = kernels.round_to_shorts(row + first, count, shorts);
    Byte* head = lane.panel + lane.width() * kLayout.head_start(first / kBlock);
    std::memcpy(head + 4 * lane.column, &scale, 4);
    scatter<4>(shorts, 0, 2 * count, {head + 4 * lane.width(), lane.lanes, lane.column});
  }
}

// One group of blocks at a time, so that the lines being filled stay in the cache from row to row.
template <Format F>
void pack_group(const Kernels& kernels, const Byte* row, Index inputs, Index group, const Lane& lane) {
  constexpr Layout kLayout = layout_of(F);
  const Index first = group * kBlocksPerGroup * kBlock, end = std::min<Index>(first + kBlocksPerGroup * kBlock, inputs);
  if constexpr (F == Format::Int16) {
    pack_shorts(kernels, reinterpret_cast<const float*>(row), first, end, lane);
  } else if constexpr (!kLayout.quantised()) {
    scatter<F == Format::F16 ? 2 : 4>(row, first * kLayout.bits / 8, end * kLayout.bits / 8, lane);
  } else {
    for (Index index = first / kBlock; index < end / kBlock; ++index) {
      if (kLayout.span && index % kLayout.blocks_per_head() == 0) write_head(kLayout, row, index, lane);
      if constexpr (kLayout.tiny_floats) {
        scatter<2>(row, kLayout.block_start(index), kLayout.block_start(index) + kBlock, lane);
        continue;
      }
      const Block block = F == Format::Q6_K ? read_q6k_block(row, index)
                          : kLayout.grouped ? read_q4k_or_q5k_block(kLayout, row, index)
                                            : read_plain_block(kLayout, row, index);
      write_block(kLayout, block, index, lane);
    }
  }
}

template <int... F>
auto packer_of(Format format, std::integer_sequence<int, F...>) {
  constexpr decltype(&pack_group<Format::F32>) kPackers[] = {pack_group<Format(F)>...};
  return kPackers[static_cast<int>(format)];
}

}  // namespace

// The panels must start out as zeros, which then pad them.
void run(Context& context, const Pack& op) {
  const Panels& panels = op.panels;
  const Index end_row = op.first_row + op.rows;
  require(end_row <= panels.outputs, "more rows than the matrix has");
  const auto pack = packer_of(panels.format, std::make_integer_sequence<int, static_cast<int>(Format::Count)>());
  const Index per_panel = context.outputs_per_panel(panels), lanes = context.kernels.lanes;
  const Index first_panel = op.first_row / per_panel, groups = divide_up(panels.inputs, kBlocksPerGroup * kBlock);
  context.pool.for_each(divide_up(end_row, per_panel) - first_panel, op.rows * panels.inputs, [&](Index item, int) {
    const Index panel = first_panel + item, base = panel * per_panel;
    Byte* data = panels.data + panel * context.panel_bytes(panels.format, panels.inputs);
    for (Index group = 0; group < groups; ++group) {
      for (Index row = std::max(base, op.first_row); row < std::min(base + per_panel, end_row); ++row) {
        const Lane lane{data, lanes, row - base + op.vector * lanes};
        pack(context.kernels, op.source + (row - op.first_row) * op.row_bytes, panels.inputs, group, lane);
      }
    }
  });
}

}  // namespace lightshard
