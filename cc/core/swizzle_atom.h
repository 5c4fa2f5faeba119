// Operands reach shared memory in panels one swizzle span wide.
#pragma once

namespace fmha {

inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelColumns = kPanelRowBytes / 2;

}  // namespace fmha
