// The Hopper backward kernels for head sizes over 256. CMake reads the names, and builds each for
// float16 and bfloat16. A problem gets the first that takes it. The columns are those of `Variant`.

// clang-format off
//           name          head  value  features
FMHA_VARIANT(d512,          512,   512, kPlain)
FMHA_VARIANT(d512_general,  512,   512, kGeneral)
// clang-format on
