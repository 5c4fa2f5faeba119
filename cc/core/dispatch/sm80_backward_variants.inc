// The portable backward kernels. CMake reads the names, and builds each for float16 and bfloat16,
// unless it ends in `_tf32`. A problem gets the first that takes it and fits the GPU, but see
// sm80_backward_choice.h. The `slopes` kernels compute the ALiBi slopes' gradient in a pass beside
// the others, for programs that 0.1.0 exported.
//
// The columns are the fields of Sm80BackwardVariant:
//   head, value  The largest head sizes of Q and K, and of V.
//   role         Which gradients it computes: dV, dK (with dQ), both, or the slopes'.
//   keys         In a tile.
//   WGs          Warpgroups in a CTA. With two, or with 128 keys, an SM needs up to 164 KB.
//   strip        The columns of an M block of Q or dO in one buffer, or 0 if all operands stream.
//   stages       How many such buffers.
//   CTAs         Per SM, as registers allow.

// clang-format off
//           name                      head value features          role           keys WGs  strip stages CTAs
FMHA_VARIANT(tall_d64,                  64,   64, kPlain,           Role::kBoth,    128,  1,    64,     3,   2)
FMHA_VARIANT(both_d64,                  64,   64, kPlain,           Role::kBoth,     64,  1,    64,     3,   3)
FMHA_VARIANT(paired_d128,              128,  128, kPlain,           Role::kBoth,    128,  2,   128,     2,   1)
FMHA_VARIANT(both_d128,                128,  128, kPlain,           Role::kBoth,     64,  1,   128,     3,   2)
FMHA_VARIANT(paired_d256,              256,  256, kPlain,           Role::kBoth,     64,  2,   256,     1,   1)
FMHA_VARIANT(values_d256,              256,  256, kPlain,           Role::kDv,       64,  1,   128,     3,   2)
FMHA_VARIANT(keys_d256,                256,  256, kPlain,           Role::kDk,       64,  1,    64,     3,   2)
FMHA_VARIANT(values_d512,              512,  512, kPlain,           Role::kDv,       64,  1,     0,     4,   2)
FMHA_VARIANT(keys_d512,                512,  512, kPlain,           Role::kDk,       64,  1,     0,     4,   2)
FMHA_VARIANT(both_d64_general,          64,   64, kGeneral,         Role::kBoth,     64,  1,    64,     3,   2)
FMHA_VARIANT(values_d128_general,      128,  128, kGeneral,         Role::kDv,       64,  1,    64,     4,   2)
FMHA_VARIANT(keys_d128_general,        128,  128, kGeneral,         Role::kDk,       64,  1,    64,     4,   2)
FMHA_VARIANT(values_d256_general,      256,  256, kGeneral,         Role::kDv,       64,  1,    64,     4,   2)
FMHA_VARIANT(keys_d256_general,        256,  256, kGeneral,         Role::kDk,       64,  1,    64,     3,   2)
FMHA_VARIANT(values_d512_general,      512,  512, kGeneral,         Role::kDv,       64,  1,     0,     4,   2)
FMHA_VARIANT(keys_d512_general,        512,  512, kGeneral,         Role::kDk,       64,  1,     0,     4,   2)
FMHA_VARIANT(both_d64_tf32,             64,   64, kPlain | kTf32,   Role::kBoth,     64,  1,     0,     4,   2)
FMHA_VARIANT(values_d512_tf32,         512,  512, kPlain | kTf32,   Role::kDv,       64,  1,     0,     4,   2)
FMHA_VARIANT(keys_d512_tf32,           512,  512, kPlain | kTf32,   Role::kDk,       64,  1,     0,     4,   2)
FMHA_VARIANT(both_d64_general_tf32,     64,   64, kGeneral | kTf32, Role::kBoth,     64,  1,     0,     4,   2)
FMHA_VARIANT(values_d512_general_tf32, 512,  512, kGeneral | kTf32, Role::kDv,       64,  1,     0,     4,   2)
FMHA_VARIANT(keys_d512_general_tf32,   512,  512, kGeneral | kTf32, Role::kDk,       64,  1,     0,     4,   2)
FMHA_VARIANT(slopes_d64,                64,   64, kSlopes,          Role::kDslopes,  64,  1,    64,     3,   2)
FMHA_VARIANT(slopes_d128,              128,  128, kSlopes,          Role::kDslopes,  64,  1,    64,     4,   2)
FMHA_VARIANT(slopes_d256,              256,  256, kSlopes,          Role::kDslopes,  64,  1,    64,     3,   2)
// clang-format on
