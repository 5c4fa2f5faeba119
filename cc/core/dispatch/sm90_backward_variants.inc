// The Hopper backward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// The columns are the fields of Sm90BackwardVariant. A problem gets the first that takes it.

// clang-format off
//                    name      head value queries plan              out and sum stages, scores
FMHA_BACKWARD_VARIANT(d64,        64,  64, 128,    WgSchedule::kStaggered, 2, 2)
FMHA_BACKWARD_VARIANT(d96,        96,  96,  64,    WgSchedule::kStaggered, 2, 2)
FMHA_BACKWARD_VARIANT(d128,      128, 128,  64,    WgSchedule::kStaggered, 2, 2)
FMHA_BACKWARD_VARIANT(d192_128,  192, 128,  64,    WgSchedule::kLean,      2, 1)
FMHA_BACKWARD_VARIANT(d192,      192, 192,  64,    WgSchedule::kRoles,     2, 1)
FMHA_BACKWARD_VARIANT(d256,      256, 256,  64,    WgSchedule::kRoles,     1, 1)

FMHA_BACKWARD_VARIANT(d64_masked,     64,  64, 128, WgSchedule::kStaggered, 2, 2, Scores::kMasked)
FMHA_BACKWARD_VARIANT(d64_general,    64,  64, 128, WgSchedule::kStaggered, 2, 2, Scores::kGeneral)
FMHA_BACKWARD_VARIANT(d128_masked,   128, 128,  64, WgSchedule::kStaggered, 2, 2, Scores::kMasked)
FMHA_BACKWARD_VARIANT(d128_dropout,  128, 128,  64, WgSchedule::kStaggered, 2, 2, Scores::kDropout)
FMHA_BACKWARD_VARIANT(d128_general,  128, 128,  64, WgSchedule::kStaggered, 2, 2, Scores::kGeneral)
FMHA_BACKWARD_VARIANT(d192_general,  192, 192,  64, WgSchedule::kRoles,     2, 1, Scores::kGeneral)
FMHA_BACKWARD_VARIANT(d256_general,  256, 256,  64, WgSchedule::kRoles,     1, 1, Scores::kGeneral)
// clang-format on
