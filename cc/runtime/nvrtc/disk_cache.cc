// An entry is a file named by its key's hash. It holds a checksum of the rest, the whole key, and
// the binary's symbol and code. Null characters end the key and the symbol.
#include "runtime/nvrtc/disk_cache.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

namespace fmha {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHashDigits = 16;

// FNV-1a. A collision of two keys costs only a compilation, since the entry has the key.
std::string hash_of(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char digits[kHashDigits + 1];
  std::snprintf(digits, sizeof(digits), "%016" PRIx64, hash);
  return digits;
}

// Empty if there is no folder to use.
fs::path path_for(const std::string& key) {
  constexpr const char* kFolders[][2] = {
      {"JAX_FMHA_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "jax_fmha"}, {"HOME", ".cache/jax_fmha"}};
  for (const auto& [variable, below] : kFolders) {
    const char* const base = std::getenv(variable);
    if (base && *base) return fs::path(base) / below / (hash_of(key) + ".kernel");
  }
  return {};
}

}  // namespace

std::optional<Binary> read_cached(const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(path_for(key), std::ios::binary).rdbuf();
  const std::string entry = stream.str();
  if (entry.size() < kHashDigits) return {};
  const std::string_view rest = std::string_view(entry).substr(kHashDigits);
  if (entry.compare(0, kHashDigits, hash_of(rest)) != 0) return {};

  const size_t symbol = key.size() + 1, end = rest.find('\0', symbol);
  if (rest.substr(0, symbol) != key + '\0' || end == rest.npos) return {};
  return Binary{std::string(rest.substr(symbol, end - symbol)), std::string(rest.substr(end + 1))};
}

void write_cached(const std::string& key, const Binary& binary) {
  const fs::path path = path_for(key);
  if (path.empty()) return;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);

  // Readers see a whole entry or none. The name is random, because hosts may share the folder.
  std::random_device random;
  fs::path draft = path;
  draft += "." + std::to_string(uint64_t{random()} << 32 | random());
  const std::string rest = key + '\0' + binary.symbol + '\0' + binary.code;
  std::ofstream file(draft, std::ios::binary);
  file << hash_of(rest) << rest;
  file.close();
  if (file) fs::rename(draft, path, error);
  fs::remove(draft, error);
}

}  // namespace fmha
