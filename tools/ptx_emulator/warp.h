// A warp's registers and control flow.
#pragma once

#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

#include "ptx_emulator/fault.h"
#include "ptx_emulator/kernel.h"
#include "ptx_emulator/memory.h"
#include "ptx_emulator/queues.h"

namespace fmha::emulator {

class Block;

// Lanes that branch apart go on as separate paths. The path furthest behind in the text runs first,
// and paths that meet are joined.
class Warp {
 public:
  Warp(Block& block, int index);

  // Readies the warp for another CTA of the grid. Its registers keep the last CTA's leftovers,
  // since filling them again would take longer than an idle CTA runs.
  void start();
  // Runs until all paths wait, or for this many branches. Returns whether it got anywhere.
  bool run(int branches);
  std::string describe_waits() const;

  Block& block() const { return block_; }
  int index() const { return index_; }
  LaneMask live_lanes() const { return live_; }

  // Registers.

  template <class T>
  T* values(int slot) {
    return reinterpret_cast<T*>(&slots_[slot]);
  }

  template <class T>
  void write(int slot, LaneMask lanes, const PerLane<T>& results) {
    T* const target = values<T>(slot);
    if (lanes == kAllLanes) {
      std::memcpy(target, results.data(), sizeof(results));
    } else {
      for_each_lane(lanes, [&](int lane) { target[lane] = results[lane]; });
    }
  }

  uint64_t get(const Operand& operand, int lane, int bytes = 4) {
    return operand.is_wide || (operand.kind == Operand::kConstant && bytes == 8)
               ? values<uint64_t>(operand.slot_for(8))[lane]
               : values<uint32_t>(operand.slot)[lane];
  }

  void set(const Operand& operand, int lane, uint64_t value) {
    if (operand.is_wide) {
      values<uint64_t>(operand.slot)[lane] = value;
    } else {
      values<uint32_t>(operand.slot)[lane] = value;
    }
  }

  void set_all(const Operand& operand, LaneMask lanes, uint64_t value) {
    for_each_lane(lanes, [&](int lane) { set(operand, lane, value); });
  }

  LaneMask lanes_where(const Operand& predicate);

  PerLane<bool> carry{};  // Of the last instruction with `.cc`.

  // Memory. Both fail for bytes that are out of range or not aligned.

  uint8_t* locate(Space space, uint64_t address, int lane, size_t bytes, size_t alignment,
                  Access access);
  uint8_t* locate(Space space, const Operand& address, int lane, size_t bytes, size_t alignment,
                  Access access) {
    return locate(space, address_of(address, lane), lane, bytes, alignment, access);
  }

  uint64_t address_of(const Operand& address, int lane) {
    if (address.kind != Operand::kAddress) fail("expected an address");
    const Operand& base = address.elements[0];
    const uint64_t sum = get(base, lane, 8) + address.value;
    return base.kind == Operand::kRegister && !base.is_wide ? uint32_t(sum) : sum;
  }

  // Control flow, for the instruction that is running.

  void jump(LaneMask lanes, int target);
  void exit(LaneMask lanes);
  // The instruction has had no effect, and is tried again in a later time slice.
  void stall(const char* reason, uint64_t address = 0);
  // Stalls unless all live `members` are at this instruction.
  bool gather(LaneMask members);
  // The same, but they may be at any instruction that calls this.
  void meet(LaneMask members);
  // Stalls every other time, so that the other warps run first.
  bool yield();
  // Lets the others run if this instruction sees what it saw before.
  void poll(uint64_t observation);

  // Unfinished work.
  PerLane<GroupQueue<SmallCopy>> small_copies;
  PerLane<GroupQueue<BulkStore>> bulk_stores;
  GroupQueue<Product> products;

 private:
  struct Path {
    int position;
    LaneMask lanes;
    const char* waits_for = nullptr;
    uint64_t address = 0;
    bool is_meeting = false;
  };

  void set_special_registers();
  void add_path(Path path);
  bool choose_path();
  void run_path();

  Block& block_;
  const Kernel& kernel_;
  const int index_;
  std::vector<Slot> slots_;
  std::vector<uint8_t> local_memory_;

  LaneMask live_ = 0;
  Path current_{};
  std::vector<Path> others_;  // In the order of their positions.
  int next_position_ = 0;
  bool is_interrupted_ = false, has_yielded_ = false;
  bool has_advanced_ = false, has_spun_ = false, has_seen_news_ = false;
  std::unordered_map<int, uint64_t> observations_;
};

}  // namespace fmha::emulator
