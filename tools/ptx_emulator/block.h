// A CTA's shared memory, and the order in which its warps and copies are scheduled.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "ptx_emulator/barriers.h"
#include "ptx_emulator/launch.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {

class Block {
 public:
  Block(const Launch& launch, std::mt19937& random);
  Block(const Block&) = delete;

  // Becomes the CTA with this index in the grid.
  void start(int64_t index);
  // Gives the warps a time slice. Returns whether anything happened.
  bool advance();
  bool is_finished() const { return live_warps() == 0; }
  std::string describe_waits() const;

  const Launch& launch() const { return launch_; }
  int64_t index() const { return index_; }
  int live_warps() const;

  uint8_t* shared(uint64_t address, size_t bytes) {
    if (address < kSharedStart || address > shared_.size() || bytes > shared_.size() - address) {
      refuse_shared(address, bytes);
    }
    return &shared_[address];
  }
  uint64_t shared_address_of(const uint8_t* bytes) const { return bytes - shared_.data(); }

  NamedBarrier& named_barrier(uint64_t number);

  // `land` completes a copy into shared memory. It mostly runs when no warp can do without it.
  void land_later(std::function<void()> land) { landings_.push_back(std::move(land)); }

 private:
  struct Runner {
    Warp* warp;
    // It runs in one round of this many while others can run, so that some warps fall far behind.
    uint32_t slowness;
  };

  bool run_warps(bool includes_slow);
  bool land_one();
  [[noreturn]] void refuse_shared(uint64_t address, size_t bytes) const;

  const Launch& launch_;
  std::mt19937& random_;
  int64_t index_ = 0;
  std::vector<uint8_t> shared_;
  std::vector<Warp> warps_;
  std::vector<Runner> runners_;
  std::array<NamedBarrier, 16> named_barriers_;
  std::vector<std::function<void()>> landings_;
};

}  // namespace fmha::emulator
