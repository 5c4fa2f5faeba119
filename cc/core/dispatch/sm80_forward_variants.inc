// The portable forward kernels. CMake reads the names, and builds each for float16 and bfloat16.
// The columns are the fields of Sm80ForwardVariant. A problem gets the first that takes it.
//
// With two slabs, each fragment of keys or values serves two products. With one, shared memory is
// the limit, but registers allow no more at head size 256, or beside options.

// clang-format off
//                    name                  head value shape           slabs keys stages residents 8-bit  scores
FMHA_PORTABLE_VARIANT(narrow_d128,           128, 128, Shape::kNarrow, 1,    64,  2,     3,        false)
FMHA_PORTABLE_VARIANT(narrow_d256,           256, 256, Shape::kNarrow, 1,    64,  1,     3,        false)
FMHA_PORTABLE_VARIANT(narrow_d128_8_bit,     128, 128, Shape::kNarrow, 1,   128,  1,     3,        true)
FMHA_PORTABLE_VARIANT(narrow_d256_8_bit,     256, 256, Shape::kNarrow, 1,    64,  2,     2,        true)
FMHA_PORTABLE_VARIANT(wide_d64,               64,  64, Shape::kWide,   2,    64,  2,     3,        false, Scores::kPlain)
FMHA_PORTABLE_VARIANT(wide_d64_general,       64,  64, Shape::kWide,   1,    64,  2,     2,        false)
FMHA_PORTABLE_VARIANT(wide_d128,             128, 128, Shape::kWide,   2,    64,  1,     2,        false, Scores::kPlain)
FMHA_PORTABLE_VARIANT(wide_d128_general,     128, 128, Shape::kWide,   1,    64,  2,     2,        false)
FMHA_PORTABLE_VARIANT(wide_d256,             256, 256, Shape::kWide,   1,    64,  1,     2,        false, Scores::kPlain)
FMHA_PORTABLE_VARIANT(wide_d256_general,     256, 256, Shape::kWide,   1,    64,  1,     2,        false)
FMHA_PORTABLE_VARIANT(wide_d128_8_bit,       128, 128, Shape::kWide,   1,    64,  2,     2,        true)
FMHA_PORTABLE_VARIANT(wide_d256_8_bit,       256, 256, Shape::kWide,   1,    64,  1,     2,        true)
FMHA_PORTABLE_VARIANT(latent,                576, 512, Shape::kMla, 1,    32,  2,     2,        false, Scores::kPlain)
FMHA_PORTABLE_VARIANT(latent_8_bit,          576, 512, Shape::kMla, 1,    32,  3,     2,        true,  Scores::kPlain)
// clang-format on
