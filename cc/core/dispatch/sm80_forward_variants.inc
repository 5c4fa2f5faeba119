// The portable forward kernels. CMake reads the names, and builds each for float16 and bfloat16,
// unless it ends in `_tf32`. A problem gets the first that takes it.
//
// With two wg_tiles, each fragment of K or V serves two MMAs. With one, shared memory is the limit,
// but registers allow no more at head size 256, or beside options.
//
// The columns are the fields of Sm80ForwardVariant:
//   head, value  The largest head sizes of Q and K, and of V.
//   shape        Whether the four warps split a tile's rows (wide, streamed) or its keys (narrow).
//   tiles        wg_tiles in a CTA's tile, of 64 query rows each, or 16 if narrow.
//   N            block_n: the keys in a block.
//   stages       Buffers for blocks of K, and as many for V; or if streamed, for four strips each.
//   CTAs         Per SM, as registers allow.

// clang-format off
//           name               head value features            shape           tiles N   stages CTAs
FMHA_VARIANT(narrow_d128,       128,  128, kGeneral,           Shape::kNarrow,    1,  64,     2,  3)
FMHA_VARIANT(narrow_d256,       256,  256, kGeneral,           Shape::kNarrow,    1,  64,     1,  3)
FMHA_VARIANT(narrow_d512,       512,  512, kPlain,             Shape::kNarrow,    1,  32,     1,  2)
FMHA_VARIANT(narrow_d128_8_bit, 128,  128, k8Bit,              Shape::kNarrow,    1, 128,     1,  3)
FMHA_VARIANT(narrow_d256_8_bit, 256,  256, k8Bit,              Shape::kNarrow,    1,  64,     2,  2)
FMHA_VARIANT(narrow_d512_8_bit, 512,  512, k8Bit,              Shape::kNarrow,    1,  64,     1,  2)
FMHA_VARIANT(wide_d64,           64,   64, kPlain,             Shape::kWide,      2,  64,     2,  3)
FMHA_VARIANT(wide_d64_general,   64,   64, kGeneral,           Shape::kWide,      1,  64,     2,  2)
FMHA_VARIANT(wide_d128,         128,  128, kPlain,             Shape::kWide,      2,  64,     1,  2)
FMHA_VARIANT(wide_d128_general, 128,  128, kGeneral,           Shape::kWide,      1,  64,     2,  2)
FMHA_VARIANT(wide_d256,         256,  256, kPlain,             Shape::kWide,      1,  64,     1,  2)
FMHA_VARIANT(wide_d256_general, 256,  256, kGeneral,           Shape::kWide,      1,  64,     1,  2)
FMHA_VARIANT(wide_d128_8_bit,   128,  128, k8Bit,              Shape::kWide,      1,  64,     2,  2)
FMHA_VARIANT(wide_d256_8_bit,   256,  256, k8Bit,              Shape::kWide,      1,  64,     1,  2)
FMHA_VARIANT(streamed_d512,     512,  512, kGeneral,           Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(d128_tf32,         128,  128, kGeneral | kTf32,   Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(d512_tf32,         512,  512, kGeneral | kTf32,   Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(jvp_d64,            64,   64, kJvp,               Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(jvp_d512,          512,  512, kJvp,               Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(jvp_d512_tf32,     512,  512, kJvp | kTf32,       Shape::kStreamed,  1,  64,     3,  2)
FMHA_VARIANT(latent,            576,  512, kLatents,           Shape::kNarrow,    1,  32,     2,  2)
FMHA_VARIANT(latent_8_bit,      576,  512, kLatents | kWidens, Shape::kNarrow,    1,  32,     3,  2)
// clang-format on
