// Operands reach shared memory in atoms of the 128-byte swizzle: 64 columns of 16 bits.
#pragma once

namespace fmha {

struct SwizzleAtom {
  static constexpr int kRowBytes = 128;
  static constexpr int kColumns = kRowBytes / 2;
};

}  // namespace fmha
