cmake_minimum_required(VERSION 3.26)
project(jax_fmha LANGUAGES CXX)

option(JAX_FMHA_TESTING "Also build the tests' CPU module, and keep the ptxas logs" OFF)
set(JAX_FMHA_VARIANTS "" CACHE STRING "Build only the variants that match this regular expression")
set(JAX_FMHA_ARCHITECTURES "" CACHE STRING "Build only for these compute capabilities, as in 8.0,9.0")
set(JAX_FMHA_KERNELS_FROM "" CACHE PATH "Link the kernels of this other build of the same sources")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

include(cmake/dependencies.cmake)

# A library that does not depend on Python, so that it can come with the other build's kernels.
# The version in its name keeps apart builds on different FFI headers.
file(STRINGS ${XLA_INCLUDE_DIR}/xla/ffi/api/c_api.h ffi_version REGEX "^#define XLA_FFI_API_M")
string(REGEX REPLACE "[^0-9]+" "_" ffi_version "${ffi_version}")
function(add_host_library name)
  set(built ${JAX_FMHA_KERNELS_FROM}/lib${name}${ffi_version}.a)
  if(JAX_FMHA_KERNELS_FROM AND EXISTS ${built})
    file(CONFIGURE OUTPUT empty.cc CONTENT "")
    add_library(${name} STATIC ${CMAKE_BINARY_DIR}/empty.cc)
    target_link_libraries(${name} PUBLIC ${built})
  else()
    add_library(${name} STATIC ${ARGN})
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ${name}${ffi_version})
  endif()
endfunction()

# Decoding of custom calls, shared by the CUDA handlers and the tests' CPU ones.
add_host_library(
  decoding
  cc/ffi/call.cc
  cc/ffi/decode_attention.cc
  cc/ffi/decode_inputs.cc
  cc/ffi/decode_merge.cc
  cc/ffi/decode_quantize.cc
  cc/ffi/decode_scales.cc
  cc/ffi/decode_score_function.cc
  cc/ffi/decode_score_options.cc
  cc/ffi/decode_serving.cc
  cc/ffi/decode_sparse.cc
  cc/ffi/decode_state.cc
  cc/ffi/decode_top_k.cc)
target_include_directories(decoding PUBLIC cc)
target_compile_options(decoding PUBLIC -Wno-unknown-pragmas) # cc/core/ has nvcc's.
target_include_directories(decoding SYSTEM PUBLIC ${XLA_INCLUDE_DIR})

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(JAX_FMHA_KERNELS_FROM)
    add_library(kernels INTERFACE)
    target_include_directories(kernels INTERFACE cc)
    target_link_libraries(kernels INTERFACE ${JAX_FMHA_KERNELS_FROM}/libkernels.a
                                            ${JAX_FMHA_KERNELS_FROM}/libhopper_kernels.a)
  else()
    include(cmake/kernels.cmake)
  endif()

  set(embedded_headers ${CMAKE_BINARY_DIR}/embedded_headers.cc)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS cc/*.h cc/*.cuh cc/*.inc)
  add_custom_command(
    OUTPUT ${embedded_headers}
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/embed_headers.py
            ${CUTLASS_INCLUDE_DIR} ${embedded_headers}
    DEPENDS cmake/embed_headers.py ${headers}
    VERBATIM)

  # The launches, which the tests link too.
  add_host_library(
    runtime
    cc/runtime/backward_steps.cc
    cc/runtime/device.cc
    cc/runtime/float16_copies.cc
    cc/runtime/merge.cc
    cc/runtime/nvrtc/compiled_kernel.cc
    cc/runtime/nvrtc/compiler.cc
    cc/runtime/nvrtc/disk_cache.cc
    cc/runtime/quantize.cc
    cc/runtime/registry.cc
    cc/runtime/score_function.cc
    cc/runtime/serving_step.cc
    cc/runtime/short_attention.cc
    cc/runtime/sm80_backward.cc
    cc/runtime/sm80_forward.cc
    cc/runtime/sm90_backward.cc
    cc/runtime/sm90_forward.cc
    cc/runtime/sm90_wide_backward.cc
    cc/runtime/sparse_attention.cc
    cc/runtime/tensor_map.cc
    cc/runtime/top_k.cc
    ${embedded_headers})
  target_include_directories(runtime SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(runtime PUBLIC kernels ${CMAKE_DL_LIBS})
  target_compile_options(runtime PRIVATE -Wno-unknown-pragmas)

  nanobind_add_module(_kernels STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE cc/module.cc
                      cc/ffi/handlers.cc cc/runtime/nvrtc/architecture.cc cc/runtime/staging.cc)
  target_link_libraries(_kernels PRIVATE decoding runtime)
  if(JAX_FMHA_KERNELS_FROM)
    # CMake adds the CUDA runtime only to targets for which it compiles CUDA itself.
    target_link_libraries(_kernels PRIVATE cudart_static rt pthread dl)
  endif()
  # The CUDA runtime is linked statically, and must not be confused with JAX's own.
  target_link_options(_kernels PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _kernels LIBRARY DESTINATION jax_fmha)
else()
  message(WARNING "No nvcc was found, so jax_fmha will have only its XLA implementation.")
endif()

if(JAX_FMHA_TESTING)
  add_subdirectory(tests/cc)
endif()
