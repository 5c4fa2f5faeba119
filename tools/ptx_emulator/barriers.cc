// The state changes of mbarriers and named barriers.
#include "ptx_emulator/barriers.h"

#include <cstdlib>

#include "ptx_emulator/fault.h"

namespace fmha::emulator {

static_assert(sizeof(MemoryBarrier) == 8);

void MemoryBarrier::initialize(uint8_t* bytes, uint32_t arrivals) {
  if (arrivals == 0 || arrivals > kLargestCount) fail("an mbarrier cannot count to ", arrivals);
  auto& barrier = *reinterpret_cast<MemoryBarrier*>(bytes);
  barrier.expected_ = barrier.pending_ = arrivals;
  barrier.parity_ = 0, barrier.mark_ = kMark, barrier.bytes_ = 0;
}

MemoryBarrier& MemoryBarrier::at(uint8_t* bytes) {
  auto& barrier = *reinterpret_cast<MemoryBarrier*>(bytes);
  if (barrier.mark_ != kMark) fail("the mbarrier is not initialised, or was overwritten");
  return barrier;
}

void MemoryBarrier::arrive(uint32_t count) {
  if (count > pending_) fail("more arrivals than the mbarrier's phase expects");
  pending_ -= count;
  complete_if_due();
}

void MemoryBarrier::expect_bytes(int64_t bytes) {
  if (std::abs(bytes_ + bytes) > kLargestCount) fail("the mbarrier's count of bytes overflows");
  bytes_ += bytes;
  complete_if_due();
}

void MemoryBarrier::complete_if_due() {
  if (pending_ > 0 || bytes_ != 0) return;
  parity_ ^= 1;
  pending_ = expected_;
}

void NamedBarrier::arrive(int warp, int threads, Votes votes, bool waits) {
  if (threads % kLanes != 0) fail("a barrier cannot wait for ", threads, " threads");
  if (arrived_warps_ > 0 && threads != threads_) {
    fail("the barrier is given ", threads, " threads, but another warp gave it ", threads_);
  }
  threads_ = threads, ++arrived_warps_;
  votes_.threads += votes.threads, votes_.in_favour += votes.in_favour;
  waiting_ |= uint32_t{waits} << warp;
}

void NamedBarrier::release_if_due(int live_warps) {
  if (arrived_warps_ < (threads_ > 0 ? threads_ / kLanes : live_warps)) return;
  for_each_lane(waiting_, [&](int warp) { outcomes_[warp] = votes_; });
  released_ |= waiting_;
  waiting_ = 0, arrived_warps_ = 0, votes_ = {};
}

const NamedBarrier::Votes* NamedBarrier::leave(int warp) {
  if (!(released_ >> warp & 1)) return nullptr;
  released_ &= ~(1u << warp);
  return &outcomes_[warp];
}

}  // namespace fmha::emulator
