// Runs a grid's CTAs a few at a time, and reports deadlock.
#include "ptx_emulator/launch.h"

#include <algorithm>
#include <cfenv>
#include <list>
#include <random>

#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"

namespace fmha::emulator {
namespace {

// Enough for CTAs to race each other, and few enough to stay in the cache. More join them when all
// of these wait.
constexpr size_t kUsualResidentCtas = 3;
// A loop may poll for a while and then go on by itself.
constexpr int kIdleRoundsToGrow = 4, kIdleRoundsToGiveUp = 1000;

// XLA's threads flush subnormals, which here is each instruction's own choice.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

size_t shared_memory_of(const Launch& launch) {
  return launch.kernel.dynamic_shared_start + launch.shared_bytes;
}

// How many CTAs the GPU holds at once, leaving registers out of account.
size_t capacity_for(const Launch& launch) {
  const size_t by_threads = 2048 / launch.threads.count();
  const size_t by_shared_memory = launch.settings.shared_bytes() / shared_memory_of(launch);
  return launch.settings.num_sms * std::min({size_t{32}, by_threads, by_shared_memory});
}

void check_shape(const Launch& launch) {
  const Extent blocks = launch.blocks;
  if (blocks.count() == 0 || blocks.x >> 31 || blocks.y > 65535 || blocks.z > 65535) {
    fail("no grid has ", blocks.x, " by ", blocks.y, " by ", blocks.z, " blocks");
  }
  if (launch.threads.count() == 0 || launch.threads.count() > launch.kernel.max_threads) {
    fail("the kernel cannot have ", launch.threads.count(), " threads");
  }
  if (capacity_for(launch) == 0) fail("the kernel asks for too much shared memory");
}

[[noreturn]] void report_deadlock(const std::list<Block>& resident_ctas) {
  const size_t shown = std::min(resident_ctas.size(), kUsualResidentCtas);
  std::string waits;
  std::for_each_n(resident_ctas.begin(), shown,
                  [&](const Block& block) { waits += block.describe_waits(); });
  fail("deadlock (showing ", shown, " of ", resident_ctas.size(), " running blocks):", waits);
}

void run_blocks(const Launch& launch) {
  std::mt19937 random(launch.settings.seed);
  std::list<Block> resident_ctas;
  const int64_t count = launch.blocks.count();
  int64_t next = 0;
  const auto admit = [&] {
    if (next == count || resident_ctas.size() == capacity_for(launch)) return false;
    resident_ctas.emplace_back(launch, random).start(next++);
    return true;
  };
  while (resident_ctas.size() < kUsualResidentCtas && admit()) continue;

  for (int idle_rounds = 0; !resident_ctas.empty(); ++idle_rounds) {
    for (Block& block : resident_ctas) {
      if (block.advance()) idle_rounds = 0;
      if (block.is_finished() && next < count) block.start(next++);
    }
    resident_ctas.remove_if([](const Block& block) { return block.is_finished(); });
    if (idle_rounds >= kIdleRoundsToGrow && admit()) idle_rounds = 0;
    if (idle_rounds == kIdleRoundsToGiveUp) report_deadlock(resident_ctas);
  }
}

}  // namespace

void run(const Launch& launch) {
  const DefaultFloatingPoint environment;
  try {
    check_shape(launch);
    run_blocks(launch);
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  of ", launch.kernel.name, ", with seed ", launch.settings.seed);
  }
}

}  // namespace fmha::emulator
