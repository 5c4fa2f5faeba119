// Schedules a CTA's warps and copies in a seeded random order.
#include "ptx_emulator/block.h"

#include <algorithm>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {

Block::Block(const Launch& launch, std::mt19937& random) : launch_(launch), random_(random) {
  for (int warp = 0; warp * kLanes < launch.threads.count(); ++warp) {
    warps_.emplace_back(*this, warp);
  }
}

void Block::start(int64_t index) {
  index_ = index;
  shared_.assign(launch_.kernel.dynamic_shared_start + launch_.shared_bytes, kGarbage);
  named_barriers_ = {};
  runners_.clear();
  for (Warp& warp : warps_) {
    warp.start();
    runners_.push_back({&warp, random_() % 4 == 0 ? 16u : 1u});
  }
  std::shuffle(runners_.begin(), runners_.end(), random_);
}

bool Block::advance() {
  constexpr uint32_t kRoundsPerEarlyLanding = 16;
  if (random_() % kRoundsPerEarlyLanding == 0 && land_one()) return true;
  const bool has_advanced =
      run_warps(false) || (random_() % 2 && land_one()) || run_warps(true) || land_one();
  if (is_finished() && !landings_.empty()) {
    fail("block ", index_, " ended while a copy into its shared memory was on its way");
  }
  return has_advanced;
}

bool Block::run_warps(bool includes_slow) {
  constexpr uint32_t kLongestTurn = 64;
  std::swap(runners_.front(), runners_[random_() % runners_.size()]);
  bool has_advanced = false;
  for (const auto& [warp, slowness] : runners_) {
    if (!warp->live_lanes() || (!includes_slow && random_() % slowness != 0)) continue;
    has_advanced |= warp->run(includes_slow ? kLongestTurn : 1 + random_() % kLongestTurn);
  }
  return has_advanced;
}

bool Block::land_one() {
  if (landings_.empty()) return false;
  std::swap(landings_.back(), landings_[random_() % landings_.size()]);
  landings_.back()();
  landings_.pop_back();
  return true;
}

int Block::live_warps() const {
  return std::count_if(warps_.begin(), warps_.end(),
                       [](const Warp& warp) { return warp.live_lanes() != 0; });
}

std::string Block::describe_waits() const {
  std::string text;
  for (const Warp& warp : warps_) text += warp.describe_waits();
  return text;
}

NamedBarrier& Block::named_barrier(uint64_t number) {
  if (number >= named_barriers_.size()) fail("there is no barrier ", number);
  return named_barriers_[number];
}

void Block::refuse_shared(uint64_t address, size_t bytes) const {
  fail("shared access of ", bytes, " bytes at ", hexadecimal(address), ", outside ",
       hexadecimal(kSharedStart), " to ", hexadecimal(shared_.size()));
}

}  // namespace fmha::emulator
