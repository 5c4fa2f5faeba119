// The portable backward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// The columns are the fields of Sm80BackwardVariant. A problem gets the first that takes it.
// Those for the slopes run beside the others, and on Hopper too.

// clang-format off
//           name                 head value features  role            strip stages CTAs
FMHA_VARIANT(both_d64,             64,   64, kPlain,   Role::kBoth,      64,     3,   3)
FMHA_VARIANT(both_d128,           128,  128, kPlain,   Role::kBoth,     128,     3,   2)
FMHA_VARIANT(values_d256,         256,  256, kPlain,   Role::kDv,       128,     3,   2)
FMHA_VARIANT(keys_d256,           256,  256, kPlain,   Role::kDk,        64,     3,   2)
FMHA_VARIANT(both_d64_general,     64,   64, kGeneral, Role::kBoth,      64,     3,   2)
FMHA_VARIANT(values_d128_general, 128,  128, kGeneral, Role::kDv,        64,     4,   2)
FMHA_VARIANT(keys_d128_general,   128,  128, kGeneral, Role::kDk,        64,     4,   2)
FMHA_VARIANT(values_d256_general, 256,  256, kGeneral, Role::kDv,        64,     4,   2)
FMHA_VARIANT(keys_d256_general,   256,  256, kGeneral, Role::kDk,        64,     3,   2)
FMHA_VARIANT(slopes_d64,           64,   64, kSlopes,  Role::kDslopes,   64,     3,   2)
FMHA_VARIANT(slopes_d128,         128,  128, kSlopes,  Role::kDslopes,   64,     4,   2)
FMHA_VARIANT(slopes_d256,         256,  256, kSlopes,  Role::kDslopes,   64,     3,   2)
// clang-format on
