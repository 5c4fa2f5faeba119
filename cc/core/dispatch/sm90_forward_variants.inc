// The Hopper forward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// Smaller head sizes come first.
//
// Up to head size 96 the exponentials take about as long as the GEMMs, and a third warpgroup keeps
// both units busy. Beyond it O leaves registers for only two. Blocks are as wide as registers and
// shared memory allow, except at 256, where 64 keys waste less than 80 and run as fast. One
// warpgroup is for decoding, which is bound by memory: more would only compute rows that are not
// there. It also spreads a small problem over more SMs. Kernels for a single option are for what
// models use most.
//
// The columns are the fields of Sm90ForwardVariant:
//   head, value  The largest head sizes of Q and K, and of V.
//   WGs          wg_tiles: warpgroup tiles of 64 query rows in a CTA's tile.
//   N            block_n: the keys in a block.
//   K, Q         key_stages (for K, and at least as many for V) and query_stages: pipeline depths. A
//                block takes two stages if it is wider than 256, or has a tangent.
//   early        early_softmax: start on a block's P while the PV GEMM still reads the last.
//   speed        A rough TFLOP/s on long sequences, to compare variants by.

// clang-format off
//           name                 head  value  features                   WGs    N  K  Q  early  speed
FMHA_VARIANT(d32,                   32,    32, kDense,                      3, 128, 4, 2, false,   380)
FMHA_VARIANT(d64,                   64,    64, kDense,                      3, 128, 4, 2, false,   670)
FMHA_VARIANT(d64_window,            64,    64, kDense,                      3,  80, 5, 2, false,   625)
FMHA_VARIANT(d64_short,             64,    64, kDense,                      2, 128, 2, 2, false,   545)
FMHA_VARIANT(d64_small,             64,    64, kDense,                      1, 128, 4, 2, false,   340)
FMHA_VARIANT(d96,                   96,    96, kDense,                      3,  96, 3, 1, false,   730)
FMHA_VARIANT(d128,                 128,   128, kDense,                      2, 128, 3, 1, true,    820)
FMHA_VARIANT(d128_small,           128,   128, kDense,                      1, 128, 3, 2, true,    440)
FMHA_VARIANT(d192_128,             192,   128, kDense,                      2, 128, 2, 1, false,   820)
FMHA_VARIANT(d192,                 192,   192, kDense,                      2,  96, 2, 1, false,   820)
FMHA_VARIANT(d192_small,           192,   192, kDense,                      1,  96, 2, 1, false,   580)
FMHA_VARIANT(d256,                 256,   256, kDense,                      2,  64, 2, 1, false,   845)
FMHA_VARIANT(d256_small,           256,   256, kDense,                      1,  64, 3, 1, false,   580)
FMHA_VARIANT(d384,                 384,   384, kDense,                      1,  64, 2, 1, false,   580)
FMHA_VARIANT(d512,                 512,   512, kDense,                      1,  64, 2, 1, false,   600)
FMHA_VARIANT(d64_planned,           64,    64, kPlanned,                    3, 128, 4, 2, false,   670)
FMHA_VARIANT(d64_decode,            64,    64, kPlanned,                    1, 128, 4, 2, false,   400)
FMHA_VARIANT(d96_planned,           96,    96, kPlanned,                    2, 128, 3, 1, true,    700)
FMHA_VARIANT(d128_planned,         128,   128, kPlanned,                    2, 128, 3, 1, true,    820)
FMHA_VARIANT(d128_decode,          128,   128, kPlanned,                    1, 128, 3, 2, true,    550)
FMHA_VARIANT(d192_128_planned,     192,   128, kPlanned,                    2, 128, 2, 1, false,   820)
FMHA_VARIANT(d192_planned,         192,   192, kPlanned,                    2,  96, 2, 1, false,   820)
FMHA_VARIANT(d256_planned,         256,   256, kPlanned,                    2,  64, 2, 1, false,   845)
FMHA_VARIANT(d256_decode,          256,   256, kPlanned,                    1,  64, 3, 1, false,   600)
FMHA_VARIANT(d512_planned,         512,   512, kPlanned,                    1,  64, 2, 1, false,   600)
FMHA_VARIANT(latent,               576,   512, kLatents,                    1,  64, 2, 1, false,   650)
FMHA_VARIANT(latent_masked,        576,   512, kLatents | kRows,            1,  64, 2, 1, false,   650)
FMHA_VARIANT(d64_masked,            64,    64, kMasked,                     3, 128, 4, 2, false,   670)
FMHA_VARIANT(d64_lists,             64,    64, kListed,                     2, 128, 4, 2, true,    560)
FMHA_VARIANT(d64_lists_function,    64,    64, kListed | kFunction,         2, 128, 4, 2, false,   520)
FMHA_VARIANT(d64_function,          64,    64, kMasked | kFunction,         2, 128, 4, 2, false,   520)
FMHA_VARIANT(d32_bias,              32,    32, kMasked | needs(kBias),      3, 128, 3, 1, false,   340)
FMHA_VARIANT(d64_bias,              64,    64, kMasked | needs(kBias),      2, 128, 3, 2, false,   520)
FMHA_VARIANT(d64_dropout,           64,    64, kMasked | needs(kDropout),   2, 128, 4, 2, false,   500)
FMHA_VARIANT(d64_general,           64,    64, kGeneral,                    2, 128, 4, 2, false,   480)
FMHA_VARIANT(d128_masked,          128,   128, kMasked,                     2, 128, 3, 1, true,    820)
FMHA_VARIANT(d128_lists,           128,   128, kListed,                     2, 128, 3, 1, true,    820)
FMHA_VARIANT(d128_lists_function,  128,   128, kListed | kFunction,         2, 128, 3, 1, false,   740)
FMHA_VARIANT(d128_function,        128,   128, kMasked | kFunction,         2, 128, 3, 1, false,   740)
FMHA_VARIANT(d128_soft_cap,        128,   128, kMasked | needs(kSoftCap),   2, 128, 3, 1, false,   740)
FMHA_VARIANT(d128_slopes,          128,   128, kMasked | needs(kAlibi),     2, 128, 3, 1, false,   740)
FMHA_VARIANT(d128_dropout,         128,   128, kMasked | needs(kDropout),   2, 128, 3, 1, false,   740)
FMHA_VARIANT(d128_general,         128,   128, kGeneral,                    2, 128, 2, 1, false,   720)
FMHA_VARIANT(d128_general_decode,  128,   128, kGeneral,                    1, 128, 3, 1, false,   500)
FMHA_VARIANT(d192_128_masked,      192,   128, kMasked,                     2, 128, 2, 1, false,   820)
FMHA_VARIANT(d256_soft_cap,        256,   256, kMasked | needs(kSoftCap),   2,  64, 2, 1, false,   810)
FMHA_VARIANT(d256_function,        256,   256, kMasked | kFunction,         2,  64, 2, 1, false,   810)
FMHA_VARIANT(d256_general,         256,   256, kGeneral,                    2,  64, 2, 1, false,   790)
FMHA_VARIANT(d256_general_decode,  256,   256, kGeneral,                    1,  64, 3, 1, false,   550)
FMHA_VARIANT(d512_general,         512,   512, kGeneral,                    1,  64, 2, 1, false,   560)
FMHA_VARIANT(d64_jvp,               64,    64, kJvp,                        2, 128, 4, 4, false,   600)
FMHA_VARIANT(d64_jvp_general,       64,    64, kGeneralJvp,                 2,  64, 6, 4, false,   450)
FMHA_VARIANT(d128_jvp,             128,   128, kJvp,                        2,  64, 4, 2, false,   600)
FMHA_VARIANT(d128_jvp_general,     128,   128, kGeneralJvp,                 2,  64, 4, 2, false,   500)
FMHA_VARIANT(d64_cache,             64,    64, kByHead,                     2, 128, 4, 2, false,   500)
FMHA_VARIANT(d128_cache,           128,   128, kByHead,                     2, 128, 3, 1, false,   780)
FMHA_VARIANT(d128_token_cache,     128,   128, kCache | needs(kPoolScales), 2, 128, 2, 2, false,   650)
FMHA_VARIANT(d256_cache,           256,   256, kByHead,                     2,  64, 2, 1, false,   700)
FMHA_VARIANT(d256_token_cache,     256,   256, kCache | needs(kPoolScales), 2,  64, 2, 1, false,   650)
FMHA_VARIANT(d512_cache,           512,   512, kCache,                      1,  64, 2, 1, false,   400)
FMHA_VARIANT(latent_cache,         576,   512, kLatents | kCache,           1,  64, 2, 1, false,   500)
FMHA_VARIANT(d128_general_cache,   128,   128, kGeneralCache,               2, 128, 2, 1, false,   650)
FMHA_VARIANT(d256_general_cache,   256,   256, kGeneralCache,               2,  64, 2, 1, false,   650)
FMHA_VARIANT(latent_masked_cache,  576,   512, kLatents | kCache | kRows,   1,  64, 2, 1, false,   500)
FMHA_VARIANT(d64_e4m3,              64,    64, k8Bit | needs(kE4m3Query),   2, 128, 3, 2, false,   700)
FMHA_VARIANT(d128_e4m3,            128,   128, k8Bit | needs(kE4m3Query),   2, 128, 3, 2, false,  1100)
FMHA_VARIANT(d256_e4m3,            256,   256, k8Bit | needs(kE4m3Query),   2,  64, 3, 1, false,  1200)
FMHA_VARIANT(d64_int8,              64,    64, k8Bit | needs(kInt8Query),   2, 128, 3, 2, false,   700)
FMHA_VARIANT(d128_int8,            128,   128, k8Bit | needs(kInt8Query),   2, 128, 3, 2, false,  1100)
FMHA_VARIANT(d256_int8,            256,   256, k8Bit | needs(kInt8Query),   2,  64, 3, 1, false,  1200)
// clang-format on
