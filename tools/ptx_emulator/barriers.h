// The states of PTX's two kinds of barrier.
#pragma once

#include <array>
#include <cstdint>

#include "ptx_emulator/lanes.h"

namespace fmha::emulator {

// An mbarrier. All its state is in its eight bytes of shared memory, so overwriting them shows.
class MemoryBarrier {
 public:
  static void initialize(uint8_t* bytes, uint32_t arrivals);
  // Fails unless the bytes were initialised.
  static MemoryBarrier& at(uint8_t* bytes);

  uint32_t parity() const { return parity_; }
  bool has_completed(uint32_t parity) const { return parity_ != (parity & 1); }

  void arrive(uint32_t count);
  // Makes this phase, or all from the next on, wait for more or fewer arrivals.
  void add_pending() { ++pending_; }
  void drop(uint32_t count) { expected_ -= count; }
  // Negative for bytes that have landed.
  void expect_bytes(int64_t bytes);

 private:
  static constexpr uint32_t kMark = 2, kLargestCount = (1 << 20) - 1;

  void complete_if_due();

  uint64_t expected_ : 20, pending_ : 20, parity_ : 1, mark_ : 2;
  int64_t bytes_ : 21;
};

// One of the barriers of bar.sync and its kin, at which whole warps arrive.
class NamedBarrier {
 public:
  struct Votes {
    int threads, in_favour;
  };

  // `threads` is 0 for all that have not exited.
  void arrive(int warp, int threads, Votes votes, bool waits);
  void release_if_due(int live_warps);

  bool is_waiting(int warp) const { return (waiting_ | released_) >> warp & 1; }
  // Once for each wait, gives the votes of all that arrived.
  const Votes* leave(int warp);

 private:
  int threads_ = 0, arrived_warps_ = 0;
  uint32_t waiting_ = 0, released_ = 0;
  Votes votes_{};
  std::array<Votes, kLanes> outcomes_{};
};

}  // namespace fmha::emulator
