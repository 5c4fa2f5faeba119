include(CheckCXXSourceRuns)

file(GLOB sources CONFIGURE_DEPENDS *.cc instructions/*.cc)
add_library(emulator STATIC ${sources})
target_include_directories(emulator PUBLIC ..)
# Registers are viewed as many types and their integers wrap. Only an fma may be fused.
target_compile_options(emulator PRIVATE -O3 -fno-strict-aliasing -fwrapv -ffp-contract=off
                                        -fno-math-errno -fno-trapping-math)
set_source_files_properties(instructions/mma.cc instructions/wgmma.cc
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

# The tests run where they are built, and several times faster with AVX2.
check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("x86-64-v3"); }]] HOST_HAS_AVX2)
if(HOST_HAS_AVX2)
  target_compile_options(emulator PRIVATE -march=x86-64-v3)
endif()
