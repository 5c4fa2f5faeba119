// The Hopper backward kernels. CMake reads the names, and builds each for float16 and bfloat16. A
// problem gets the first that takes it.
//
// The columns are the fields of Sm90BackwardVariant:
//   head, value  The largest head sizes of Q and K, and of V.
//   M            block_m: the queries in one step's M block.
//   wg_schedule  How the two consumer warpgroups share a step.
//   dO, dQ       dout_stages and dq_stages: shared-memory buffers for each.

// clang-format off
//           name                 head  value  features                     M  wg_schedule             dO  dQ
FMHA_VARIANT(d64,                   64,    64, kPlain,                    128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d96,                   96,    96, kPlain,                     64, WgSchedule::kPingPong,   3,  1)
FMHA_VARIANT(d128,                 128,   128, kPlain,                     64, WgSchedule::kPingPong,   3,  1)
FMHA_VARIANT(d192_128,             192,   128, kPlain,                     64, WgSchedule::kLean,       2,  1)
FMHA_VARIANT(d192,                 192,   192, kPlain,                     64, WgSchedule::kRoles,      2,  1)
FMHA_VARIANT(d256,                 256,   256, kPlain,                     64, WgSchedule::kRoles,      1,  1)
FMHA_VARIANT(d64_lists,             64,    64, kListed,                   128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d64_lists_function,    64,    64, kListed | kFunction,       128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d64_function,          64,    64, kMasked | kFunction,       128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d64_masked,            64,    64, kMasked,                   128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d64_bias,              64,    64, kMasked | needs(kBias),    128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d64_general,           64,    64, kGeneral,                  128, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d128_lists,           128,   128, kListed,                    64, WgSchedule::kPingPong,   3,  1)
FMHA_VARIANT(d128_lists_function,  128,   128, kListed | kFunction,        64, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d128_function,        128,   128, kMasked | kFunction,        64, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d128_masked,          128,   128, kMasked,                    64, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d128_dropout,         128,   128, kMasked | needs(kDropout),  64, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d128_general,         128,   128, kGeneral,                   64, WgSchedule::kStaggered,  2,  2)
FMHA_VARIANT(d192_function,        192,   192, kMasked | kFunction,        64, WgSchedule::kRoles,      2,  1)
FMHA_VARIANT(d192_general,         192,   192, kInRoles,                   64, WgSchedule::kRoles,      2,  1)
FMHA_VARIANT(d256_function,        256,   256, kMasked | kFunction,        64, WgSchedule::kRoles,      1,  1)
FMHA_VARIANT(d256_general,         256,   256, kInRoles,                   64, WgSchedule::kRoles,      1,  1)
// clang-format on
