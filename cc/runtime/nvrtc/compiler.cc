// Loads NVRTC, and compiles a kernel against the embedded headers.
#include "runtime/nvrtc/compiler.h"

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <utility>

#include "runtime/nvrtc/headers.h"

namespace fmha {
namespace {

struct Location {
  std::string path = "libnvrtc.so.13", version;
} location;

// Declared here, because nvrtc.h would add a download of 60 MB to every build. Zero is success.
struct Nvrtc {
  using Program = void*;
  using Strings = const char* const*;
  struct Output {
    int (*size)(Program, size_t*);
    int (*copy)(Program, char*);
  };

  Status status;
  std::string version;
  const char* (*error_string)(int);
  int (*create)(Program*, const char* source, const char* name, int, Strings texts, Strings names);
  int (*destroy)(Program*);
  int (*add_name)(Program, const char*);
  int (*compile)(Program, int, Strings options);
  int (*lowered_name)(Program, const char*, const char**);
  Output log, ptx, cubin;
};

Nvrtc load_nvrtc() {
  Nvrtc nvrtc{};
  const auto fail = [&] {
    nvrtc.status = unsupported("score_mod needs NVRTC 13, which failed to load (", dlerror(),
                               "); install jax_fmha[cuda], or pass implementation='xla'");
  };
  void* const library = dlopen(location.path.c_str(), RTLD_NOW);
  if (!library) return fail(), nvrtc;
  const auto find = [&](const char* name, auto*& function) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
    if (!function) fail();
  };
  int (*version)(int*, int*);
  find("nvrtcVersion", version);
  find("nvrtcGetErrorString", nvrtc.error_string);
  find("nvrtcCreateProgram", nvrtc.create);
  find("nvrtcDestroyProgram", nvrtc.destroy);
  find("nvrtcAddNameExpression", nvrtc.add_name);
  find("nvrtcCompileProgram", nvrtc.compile);
  find("nvrtcGetLoweredName", nvrtc.lowered_name);
  find("nvrtcGetProgramLogSize", nvrtc.log.size), find("nvrtcGetProgramLog", nvrtc.log.copy);
  find("nvrtcGetPTXSize", nvrtc.ptx.size), find("nvrtcGetPTX", nvrtc.ptx.copy);
  find("nvrtcGetCUBINSize", nvrtc.cubin.size), find("nvrtcGetCUBIN", nvrtc.cubin.copy);
  if (!nvrtc.status.ok()) return nvrtc;

  int major = 0, minor = 0;
  version(&major, &minor);
  nvrtc.version = std::to_string(major) + "." + std::to_string(minor);
  // NVRTC 13.0 does not look beside itself for this. If it is not there, the log will say so.
  const std::string folder = location.path.substr(0, location.path.rfind('/') + 1);
  dlopen((folder + "libnvrtc-builtins.so." + nvrtc.version).c_str(), RTLD_NOW);
  return nvrtc;
}

const Nvrtc& loaded_nvrtc() {
  static const Nvrtc nvrtc = load_nvrtc();
  return nvrtc;
}

std::vector<std::string> options_for(const CompileRequest& request) {
  return {"--gpu-architecture=" + request.architecture,
          // As in cmake/kernels.cmake.
          "--std=c++17", "--ftz=true", "-DNDEBUG", "-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",
          // The headers also have functions for the host, which NVRTC would refuse.
          "--device-as-default-execution-space", "--pre-include=runtime/nvrtc/stand_ins/cutlass.h",
          "--pre-include=runtime/nvrtc/stand_ins/halves.h",
          // Without textures and the device runtime.
          "--minimal",
          // Its own cache would store each kernel a second time, and hide ptxas's log.
          "--no-cache", "--ptxas-options=-v",
          // It would lift the limit for the whole process and its children.
          "--modify-stack-limit=false"};
}

std::string read(const Nvrtc::Output& output, Nvrtc::Program program) {
  size_t size = 0;
  output.size(program, &size);
  std::string bytes(size, '\0');
  if (size > 0) output.copy(program, bytes.data());
  return bytes;
}

bool logs_compiles() {
  const char* const setting = std::getenv("JAX_FMHA_LOG_COMPILES");
  return setting && std::string_view(setting) == "1";
}

}  // namespace

void locate_nvrtc(std::string path, std::string version) {
  location = {std::move(path), std::move(version)};
}

Status describe(const CompileRequest& request, std::string* description) {
  std::string version = location.version;
  if (version.empty()) {
    FMHA_RETURN_IF_FAILED(loaded_nvrtc().status);
    version = loaded_nvrtc().version;
  }
  *description = "NVRTC " + version + "\nheaders " + headers_digest() + "\n";
  for (const std::string& option : options_for(request)) *description += option + "\n";
  *description += request.kernel + "\n" + request.source;
  return {};
}

Status compile(const CompileRequest& request, Binary* binary) {
  const auto start = std::chrono::steady_clock::now();
  const Nvrtc& nvrtc = loaded_nvrtc();
  FMHA_RETURN_IF_FAILED(nvrtc.status);

  std::vector<const char*> names, texts, options;
  for (const auto& [name, text] : embedded_headers()) names.push_back(name), texts.push_back(text);
  const std::vector<std::string> option_strings = options_for(request);
  for (const std::string& option : option_strings) options.push_back(option.c_str());

  Nvrtc::Program program = nullptr;
  const std::unique_ptr<Nvrtc::Program, decltype(nvrtc.destroy)> owner(&program, nvrtc.destroy);
  const char *const kernel = request.kernel.c_str(), *symbol = nullptr;
  int error = nvrtc.create(&program, request.source.c_str(), "kernel.cu", names.size(),
                           texts.data(), names.data());
  if (!error) error = nvrtc.add_name(program, kernel);
  if (!error) error = nvrtc.compile(program, options.size(), options.data());
  if (!error) error = nvrtc.lowered_name(program, kernel, &symbol);
  const std::string log = read(nvrtc.log, program).c_str();
  if (error) {
    return internal_error("NVRTC ", nvrtc.version, " could not compile ", kernel, " for ",
                          request.architecture, ": ", nvrtc.error_string(error), "\n", log);
  }
  const bool is_virtual = request.architecture.rfind("compute_", 0) == 0;
  *binary = {symbol, read(is_virtual ? nvrtc.ptx : nvrtc.cubin, program)};

  if (logs_compiles()) {
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "jax_fmha: NVRTC %s compiled %s for %s in %.2f s\n%s",
                 nvrtc.version.c_str(), kernel, request.architecture.c_str(), seconds.count(),
                 log.c_str());
  }
  return {};
}

}  // namespace fmha
