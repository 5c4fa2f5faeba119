// The compile-time shapes of the portable kernels, and which a problem gets.
#pragma once

#include "core/problem/backward_problem.h"
#include "core/scheduler/pack_gqa.h"

namespace fmha {

// What a block may use on compute capabilities 8.6, 8.9 and 12.x. The others allow more.
inline constexpr int kPortableSharedBytes = 99 * 1024;

struct Sm80ForwardVariant {
  // How the four warps share a tile.
  enum class Shape {
    kWide,    // Each has 16 rows of every slab.
    kNarrow,  // All have the same 16 rows: a quarter each of the keys, and then of the columns.
    kMla,     // The same, where values are the first columns of the keys.
  };

  const char* name;
  int head_size, value_size;  // The largest it takes. Loads fill smaller ones up with zeros.
  Shape shape;
  int wg_tiles, block_n;
  int stages;           // Buffers for blocks of keys, and as many for values.
  int ctas_per_sm;      // The blocks of threads that registers let a multiprocessor hold.
  bool has_8_bit_keys;  // And values. They are widened in registers, and queries as they load.
  Scores scores = Scores::kGeneral;  // These general kernels need no table of rows.

  constexpr int wg_tile_rows() const { return shape == Shape::kWide ? kWgTileRows : 16; }

  // One without the code for residuals.
  constexpr bool has_inference_kernel() const {
    return shape == Shape::kWide && scores == Scores::kPlain;
  }

  bool takes(const ForwardProblem& problem) const {
    // The rest of a batch must not decide a reproducible sequence's kernel.
    const bool has_few_rows =
        !problem.reproducible && int64_t{problem.typical_queries()} * problem.group_heads <= 32;
    return problem.head_size <= head_size && problem.value_size <= value_size &&
           has_8_bit_keys == is_8_bit(problem.key_type) && problem.options.kind() <= scores &&
           problem.is_mla == (shape == Shape::kMla) && (shape != Shape::kNarrow || has_few_rows);
  }
};

struct Sm80BackwardVariant {
  static constexpr int kBlockM = 64, kBlockN = 64;

  const char* name;
  int size;    // The largest head and value size that it takes.
  Role role;   // Where registers cannot hold both, the variant for the keys runs after the values'.
  int strip;   // The columns of a block of queries, or of the output's gradient, in one buffer.
  int stages;  // Such buffers.
  int ctas_per_sm;
  Scores scores;

  bool takes(const ForwardProblem& problem, bool for_slopes = false) const {
    return max(problem.head_size, problem.value_size) <= size &&
           for_slopes == (role == Role::kDslopes) && serves(scores, problem.options.kind());
  }
};

namespace sm80_forward_variants {

using Shape = Sm80ForwardVariant::Shape;

#define FMHA_PORTABLE_VARIANT(NAME, ...) \
  inline constexpr Sm80ForwardVariant NAME{#NAME, __VA_ARGS__};
#include "core/dispatch/sm80_forward_variants.inc"
#undef FMHA_PORTABLE_VARIANT

}  // namespace sm80_forward_variants

namespace sm80_backward_variants {

#define FMHA_PORTABLE_VARIANT(NAME, ...) \
  inline constexpr Sm80BackwardVariant NAME{#NAME, __VA_ARGS__};
#include "core/dispatch/sm80_backward_variants.inc"
#undef FMHA_PORTABLE_VARIANT

}  // namespace sm80_backward_variants
}  // namespace fmha
