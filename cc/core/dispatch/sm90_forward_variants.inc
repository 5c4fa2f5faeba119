// The Hopper forward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// The columns are the fields of Sm90ForwardVariant. Smaller head sizes come first.
//
// Up to head size 96 the exponentials take about as long as the products, and a third slab keeps
// both units busy. Beyond it the output leaves registers for only two. Blocks are as wide as
// registers and shared memory allow, except at 256, where 64 keys waste less than 80 and run as fast.
// One slab is for decoding, which is bound by memory: more would only compute rows that are not there.
// It also spreads a small problem over more multiprocessors.
// Kernels for a single option are for what models use most.

// clang-format off
//                   name             head value slabs keys stages query stages early  speed planned scores
FMHA_FORWARD_VARIANT(d32,               32,  32,  3,   128,  4,     2,          false,  380, false)
FMHA_FORWARD_VARIANT(d64,               64,  64,  3,   128,  4,     2,          false,  670, false)
FMHA_FORWARD_VARIANT(d64_window,        64,  64,  3,    80,  5,     2,          false,  625, false)
FMHA_FORWARD_VARIANT(d64_short,         64,  64,  2,   128,  2,     2,          false,  545, false)
FMHA_FORWARD_VARIANT(d64_small,         64,  64,  1,   128,  4,     2,          false,  340, false)
FMHA_FORWARD_VARIANT(d96,               96,  96,  3,    96,  3,     1,          false,  730, false)
FMHA_FORWARD_VARIANT(d128,             128, 128,  2,   128,  3,     1,          true,   820, false)
FMHA_FORWARD_VARIANT(d128_small,       128, 128,  1,   128,  3,     2,          true,   440, false)
FMHA_FORWARD_VARIANT(d192_128,         192, 128,  2,   128,  2,     1,          false,  820, false)
FMHA_FORWARD_VARIANT(d192,             192, 192,  2,    96,  2,     1,          false,  820, false)
FMHA_FORWARD_VARIANT(d192_small,       192, 192,  1,    96,  2,     1,          false,  580, false)
FMHA_FORWARD_VARIANT(d256,             256, 256,  2,    64,  2,     1,          false,  845, false)
FMHA_FORWARD_VARIANT(d256_small,       256, 256,  1,    64,  3,     1,          false,  580, false)

FMHA_FORWARD_VARIANT(d64_planned,       64,  64,  3,   128,  4,     2,          false,  670, true)
FMHA_FORWARD_VARIANT(d64_decode,        64,  64,  1,   128,  4,     2,          false,  400, true)
FMHA_FORWARD_VARIANT(d96_planned,       96,  96,  2,   128,  3,     1,          true,   700, true)
FMHA_FORWARD_VARIANT(d128_planned,     128, 128,  2,   128,  3,     1,          true,   820, true)
FMHA_FORWARD_VARIANT(d128_decode,      128, 128,  1,   128,  3,     2,          true,   550, true)
FMHA_FORWARD_VARIANT(d192_128_planned, 192, 128,  2,   128,  2,     1,          false,  820, true)
FMHA_FORWARD_VARIANT(d192_planned,     192, 192,  2,    96,  2,     1,          false,  820, true)
FMHA_FORWARD_VARIANT(d256_planned,     256, 256,  2,    64,  2,     1,          false,  845, true)
FMHA_FORWARD_VARIANT(d256_decode,      256, 256,  1,    64,  3,     1,          false,  600, true)
FMHA_FORWARD_VARIANT(latent,           576, 512,  1,    64,  2,     1,          false,  650, true)

FMHA_FORWARD_VARIANT(d64_masked,        64,  64,  3,   128,  4,     2,          false,  670, true, Scores::kMasked)
FMHA_FORWARD_VARIANT(d32_bias,          32,  32,  3,   128,  3,     1,          false,  340, true, Scores::kBias)
FMHA_FORWARD_VARIANT(d64_bias,          64,  64,  2,   128,  3,     2,          false,  520, true, Scores::kBias)
FMHA_FORWARD_VARIANT(d64_dropout,       64,  64,  2,   128,  4,     2,          false,  500, true, Scores::kDropout)
FMHA_FORWARD_VARIANT(d64_general,       64,  64,  2,   128,  4,     2,          false,  480, true, Scores::kGeneral)
FMHA_FORWARD_VARIANT(d128_masked,      128, 128,  2,   128,  3,     1,          true,   820, true, Scores::kMasked)
FMHA_FORWARD_VARIANT(d128_soft_cap,    128, 128,  2,   128,  3,     1,          false,  740, true, Scores::kSoftCap)
FMHA_FORWARD_VARIANT(d128_slopes,      128, 128,  2,   128,  3,     1,          false,  740, true, Scores::kSlopes)
FMHA_FORWARD_VARIANT(d128_dropout,     128, 128,  2,   128,  3,     1,          false,  740, true, Scores::kDropout)
FMHA_FORWARD_VARIANT(d128_general,     128, 128,  2,   128,  2,     1,          false,  720, true, Scores::kGeneral)
FMHA_FORWARD_VARIANT(d128_general_decode, 128, 128, 1, 128,  3,     1,          false,  500, true, Scores::kGeneral)
FMHA_FORWARD_VARIANT(d192_128_masked,  192, 128,  2,   128,  2,     1,          false,  820, true, Scores::kMasked)
FMHA_FORWARD_VARIANT(d256_soft_cap,    256, 256,  2,    64,  2,     1,          false,  810, true, Scores::kSoftCap)
FMHA_FORWARD_VARIANT(d256_general,     256, 256,  2,    64,  2,     1,          false,  790, true, Scores::kGeneral)
FMHA_FORWARD_VARIANT(d256_general_decode, 256, 256, 1,  64,  3,     1,          false,  550, true, Scores::kGeneral)

FMHA_FORWARD_VARIANT(d64_e4m3,          64,  64,  2,   128,  3,     1,          false,  700, true, Scores::kMasked, DataType::kE4m3)
FMHA_FORWARD_VARIANT(d128_e4m3,        128, 128,  2,   128,  3,     1,          false, 1100, true, Scores::kMasked, DataType::kE4m3)
FMHA_FORWARD_VARIANT(d256_e4m3,        256, 256,  2,    64,  3,     1,          false, 1200, true, Scores::kMasked, DataType::kE4m3)
FMHA_FORWARD_VARIANT(d64_int8,          64,  64,  2,   128,  3,     1,          false,  700, true, Scores::kMasked, DataType::kInt8)
FMHA_FORWARD_VARIANT(d128_int8,        128, 128,  2,   128,  3,     1,          false, 1100, true, Scores::kMasked, DataType::kInt8)
FMHA_FORWARD_VARIANT(d256_int8,        256, 256,  2,    64,  3,     1,          false, 1200, true, Scores::kMasked, DataType::kInt8)
// clang-format on
