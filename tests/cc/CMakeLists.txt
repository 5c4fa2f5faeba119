set(emulator_source ${PROJECT_SOURCE_DIR}/tools/ptx_emulator)
if(JAX_FMHA_KERNELS_FROM)
  # Like the kernels, it depends on neither Python nor JAX.
  add_library(emulator INTERFACE)
  target_include_directories(emulator INTERFACE ${PROJECT_SOURCE_DIR}/tools)
  target_link_libraries(emulator INTERFACE ${JAX_FMHA_KERNELS_FROM}/ptx_emulator/libemulator.a)
else()
  add_subdirectory(${emulator_source} ${PROJECT_BINARY_DIR}/ptx_emulator)
endif()

nanobind_add_module(_on_cpu STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
                    module.cc core_bindings.cc emulator_bindings.cc)
target_link_libraries(_on_cpu PRIVATE decoding emulator)
install(TARGETS _on_cpu LIBRARY DESTINATION tests)

if(TARGET kernels)
  # The product's own launches and kernels, with a stand-in where the CUDA runtime would be.
  target_sources(_on_cpu PRIVATE compiler_bindings.cc handlers.cc
                                 ${emulator_source}/stand_in/runtime.cc
                                 ${emulator_source}/stand_in/tensor_maps.cc)
  target_link_libraries(_on_cpu PRIVATE runtime)
  set_target_properties(_on_cpu PROPERTIES CUDA_RUNTIME_LIBRARY None)
else()
  target_sources(_on_cpu PRIVATE no_handlers.cc)
endif()
