// The portable backward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// The columns are the fields of Sm80BackwardVariant. A problem gets the first that takes it.
// Those for the slopes run beside the others, and on Hopper too.

// clang-format off
//                    name                  size role           strip  stages residents scores
FMHA_PORTABLE_VARIANT(both_d64,              64, Role::kBoth,    64,   3,     3,        Scores::kPlain)
FMHA_PORTABLE_VARIANT(both_d128,            128, Role::kBoth,   128,   3,     2,        Scores::kPlain)
FMHA_PORTABLE_VARIANT(values_d256,          256, Role::kDv, 128,   3,     2,        Scores::kPlain)
FMHA_PORTABLE_VARIANT(keys_d256,            256, Role::kDk,    64,   3,     2,        Scores::kPlain)
FMHA_PORTABLE_VARIANT(both_d64_general,      64, Role::kBoth,    64,   3,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(values_d128_general,  128, Role::kDv,  64,   4,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(keys_d128_general,    128, Role::kDk,    64,   4,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(values_d256_general,  256, Role::kDv,  64,   4,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(keys_d256_general,    256, Role::kDk,    64,   3,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(slopes_d64,            64, Role::kDslopes,  64,   3,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(slopes_d128,          128, Role::kDslopes,  64,   4,     2,        Scores::kGeneral)
FMHA_PORTABLE_VARIANT(slopes_d256,          256, Role::kDslopes,  64,   3,     2,        Scores::kGeneral)
// clang-format on
