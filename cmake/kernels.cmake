# The libraries of kernels: instantiations generated from the variant tables.

# Machine code also runs on later chips of its major version. Driver 580 cannot compile this
# compiler's PTX, so every chip that it knows gets machine code. The PTX is for chips after those.
set(codes sm_80 sm_90 sm_100 sm_120 compute_80)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  list(APPEND codes sm_110) # Thor is part of an Arm chip.
endif()
if(NOT JAX_FMHA_ARCHITECTURES STREQUAL "")
  if(NOT "${JAX_FMHA_ARCHITECTURES}," MATCHES "^(([89]|[1-9][0-9])\\.[0-9],)+$")
    message(FATAL_ERROR "JAX_FMHA_ARCHITECTURES must list compute capabilities of 8.0 or later, "
                        "as in 8.0,9.0, but is '${JAX_FMHA_ARCHITECTURES}'.")
  endif()
  # No PTX: Hopper would run it in overlapping launches, without the waits that those need.
  string(REGEX REPLACE "([0-9]+)\\.([0-9]),?" "sm_\\1\\2;" codes "${JAX_FMHA_ARCHITECTURES}")
  if(JAX_FMHA_TESTING)
    list(APPEND codes compute_80) # For the emulator.
  endif()
  list(FILTER codes INCLUDE REGEX .)
  list(REMOVE_DUPLICATES codes)
endif()

# Sets `result` to the names in a table that JAX_FMHA_VARIANTS selects.
function(read_variants result table)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
  file(STRINGS ${table} names REGEX "^FMHA_VARIANT")
  list(TRANSFORM names REPLACE "^[A-Z_]+\\(([a-z0-9_]+),.*" "\\1")
  if(JAX_FMHA_VARIANTS)
    list(FILTER names INCLUDE REGEX "^(${JAX_FMHA_VARIANTS})$")
  endif()
  set(${result} ${names} PARENT_SCOPE)
endfunction()

function(add_family library arch pass)
  read_variants(variants cc/core/dispatch/${arch}_${pass}_variants.inc)
  if(arch STREQUAL sm90 AND NOT sm_90 IN_LIST codes)
    set(variants "")
  endif()
  foreach(ELEMENT Float16 Bfloat16)
    string(TOLOWER ${ELEMENT} DTYPE)
    if(ELEMENT STREQUAL Bfloat16)
      list(FILTER variants EXCLUDE REGEX "_tf32$") # A float32 call works in float16.
    endif()
    list(TRANSFORM variants REPLACE "(.+)" "instance<${ELEMENT}, \\1>()" OUTPUT_VARIABLE INSTANCES)
    list(JOIN INSTANCES ", " INSTANCES)
    set(source ${CMAKE_BINARY_DIR}/generated/${arch}_${pass}_${DTYPE}.cu)
    configure_file(cc/kernels/${arch}/${pass}/instances.cu.in ${source} @ONLY)
    target_sources(${library} PRIVATE ${source})
  endforeach()
endfunction()

add_library(hopper_kernels STATIC cc/kernels/decode/hopper.cu cc/kernels/sparse/latent_backward.cu
                                  cc/kernels/sparse/latent_forward.cu cc/kernels/top_k/hopper_scores.cu)
add_family(hopper_kernels sm90 forward)
add_family(hopper_kernels sm90 backward)
add_family(hopper_kernels sm90 wide_backward)

add_library(
  kernels STATIC
  cc/kernels/decode/portable.cu
  cc/kernels/float16_copies/kernels.cu
  cc/kernels/float16_copies/live_tokens.cu
  cc/kernels/merge/kernel.cu
  cc/kernels/prepare/backward_block_bounds.cu
  cc/kernels/prepare/block_lists.cu
  cc/kernels/prepare/backward_row_ranges.cu
  cc/kernels/short/backward.cu
  cc/kernels/short/forward.cu
  cc/kernels/short/tangent.cu
  cc/kernels/sparse/postprocess.cu
  cc/kernels/sparse/preprocess.cu
  cc/kernels/top_k/portable_scores.cu
  cc/kernels/top_k/select.cu)
add_family(kernels sm80 forward)
add_family(kernels sm80 backward)
target_link_libraries(kernels PUBLIC hopper_kernels)

# Kernels for every GPU that on Hopper overlap launches, add vectors atomically or round to FP8.
add_library(
  two_arch_kernels OBJECT
  cc/kernels/append/kernel.cu
  cc/kernels/merge/split_kv_combine.cu
  cc/kernels/prepare/backward_postprocess.cu
  cc/kernels/prepare/backward_preprocess.cu
  cc/kernels/prepare/split_kv_plan.cu
  cc/kernels/quantize/kernel.cu
  cc/kernels/sparse/backward.cu
  cc/kernels/sparse/combine.cu
  cc/kernels/sparse/dkv.cu
  cc/kernels/sparse/forward.cu
  cc/kernels/sparse/resolve.cu)
target_sources(kernels PRIVATE $<TARGET_OBJECTS:two_arch_kernels>)

# It must let the next kernel start early on every GPU with clusters.
add_library(cluster_kernels OBJECT cc/kernels/placeholder/kernel.cu)
target_sources(kernels PRIVATE $<TARGET_OBJECTS:cluster_kernels>)
set(cluster_codes ${codes} compute_90)
list(FILTER cluster_codes EXCLUDE REGEX "_8.$")
list(JOIN cluster_codes , joined)
target_compile_options(cluster_kernels PRIVATE -arch=compute_90 -code=${joined})

set_target_properties(kernels two_arch_kernels cluster_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
list(JOIN codes , joined)
target_compile_options(kernels PRIVATE -arch=compute_80 -code=${joined})
if(sm_90 IN_LIST codes)
  target_compile_options(two_arch_kernels PRIVATE -gencode=arch=compute_90,code=sm_90)
  list(REMOVE_ITEM codes sm_90)
endif()
if(codes)
  list(JOIN codes , joined)
  target_compile_options(two_arch_kernels PRIVATE -gencode=arch=compute_80,code=[${joined}])
endif()

foreach(library kernels two_arch_kernels cluster_kernels hopper_kernels)
  target_include_directories(${library} PUBLIC cc)
  target_include_directories(${library} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # cc/runtime/nvrtc/compiler.cc repeats these options.
  # NDEBUG in every build type: an assertion is a call, and a call makes ptxas serialise wgmma.
  target_compile_definitions(${library} PRIVATE NDEBUG CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
  target_compile_options(${library} PRIVATE --expt-relaxed-constexpr --ftz=true)
  set_target_properties(${library} PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                              CUDA_VISIBILITY_PRESET hidden)
  if(JAX_FMHA_TESTING)
    # The objects carry their PTX as plain text, which is what the tests' emulator runs.
    target_compile_options(${library} PRIVATE --no-compress -Xptxas=-v)
    set_target_properties(${library} PROPERTIES CUDA_COMPILER_LAUNCHER
                                                "bash;${PROJECT_SOURCE_DIR}/cmake/keep_log.sh")
  else()
    target_compile_options(${library} PRIVATE --compress-mode=size)
  endif()
endforeach()
if(JAX_FMHA_TESTING)
  set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a)
endif()
