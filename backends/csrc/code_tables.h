// What the 16 codes stand for in the 4-bit formats whose steps are uneven. `tgi_backends` has the same values.
#pragma once

#include <cstdint>

namespace lightshard {

enum class Table { None, NF4, FP4, MXFP4, IQ4 };

// Integer dot products take each value times `multiplier`, rounded to a signed number of `bits` bits.
struct CodeTable {
  float values[16];
  float multiplier;
  int bits;
};

constexpr CodeTable code_table(Table table) {
  switch (table) {
    case Table::NF4:  // rounding moves a value by at most 1/254
      return {{-1, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f, -0.28444138169288635f,
               -0.18477343022823334f, -0.09105003625154495f, 0, 0.07958029955625534f, 0.16093020141124725f,
               0.24611230194568634f, 0.33791524171829224f, 0.44070982933044434f, 0.5626170039176941f,
               0.7229568362236023f, 1},
              127,
              8};
    case Table::FP4:  // rounding moves only 1/192, to 1/120
      return {{0, 1.f / 192, 2.f / 3, 1, 1.f / 3, 0.5f, 1.f / 6, 0.25f, 0, -1.f / 192, -2.f / 3, -1, -1.f / 3, -0.5f,
               -1.f / 6, -0.25f},
              120,
              8};
    case Table::MXFP4:
      return {{0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6}, 2, 5};
    case Table::IQ4:
      return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 1, 8};
    default:
      return {{}, 1, 8};
  }
}

// Those integers with half their range added, which makes them unsigned.
struct RoundedTable {
  std::uint8_t bytes[16];
};

constexpr RoundedTable rounded(const CodeTable& table) {
  RoundedTable result{};
  for (int i = 0; i < 16; ++i) {
    result.bytes[i] = static_cast<std::uint8_t>(table.values[i] * table.multiplier + (1 << (table.bits - 1)) + 0.5f);
  }
  return result;
}

}  // namespace lightshard
