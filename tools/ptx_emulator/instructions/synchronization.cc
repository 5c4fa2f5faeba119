// Named barriers and mbarriers.
#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/table.h"

namespace fmha::emulator {
namespace {

Execute named_barrier(Statement& statement) {
  enum { kSync, kArrive, kReduce };
  enum { kCount, kAll, kAny };
  statement.ignore({"cta", "u32", "pred"});
  // With .aligned, the table has taken .sync.
  const int action = std::max<int>(statement.take_one_of({"sync", "arrive", "red"}), kSync);
  const bool reduces = action == kReduce;
  const int reduction = reduces ? statement.require_one_of({"popc", "and", "or"}) : -1;
  const bool has_count = statement.operands.size() == (reduces ? 4 : 2);
  const Operand result = statement[0], number = statement[reduces];
  const Operand count = statement[reduces + has_count], vote = statement.operands.back();
  return [=](Warp& warp, LaneMask lanes) {
    if (!warp.gather(kAllLanes)) return;
    const int lane = first_lane(lanes);
    NamedBarrier& barrier = warp.block().named_barrier(warp.get(number, lane));
    if (!barrier.is_waiting(warp.index())) {
      const int in_favour = reduces ? count_lanes(lanes & warp.lanes_where(vote)) : 0;
      barrier.arrive(warp.index(), has_count ? warp.get(count, lane) : 0,
                     {count_lanes(lanes), in_favour}, action != kArrive);
    }
    barrier.release_if_due(warp.block().live_warps());
    if (action == kArrive) return;
    const NamedBarrier::Votes* votes = barrier.leave(warp.index());
    if (!votes) return warp.stall("a named barrier", warp.get(number, lane));
    if (!reduces) return;
    warp.set_all(result, lanes,
                 reduction == kCount ? votes->in_favour
                 : reduction == kAll ? votes->in_favour == votes->threads
                                     : votes->in_favour > 0);
  };
}

Space take_barrier_space(Statement& statement) {
  ignore_memory_hints(statement);
  statement.take("b64");
  return take_space(statement);
}

// For the instructions whose first operand is the barrier. `change` gets its bytes, and the last
// operand.
template <class Change>
Decoder changing(Change change) {
  return [=](Statement& statement) -> Execute {
    const Space space = take_barrier_space(statement);
    const Operand address = statement[0], last = statement.operands.back();
    return [=](Warp& warp, LaneMask lanes) {
      for_each_lane(lanes, [&](int lane) {
        change(warp.locate(space, address, lane, 8, 8, Access::kWrite), warp.get(last, lane));
      });
    };
  };
}

// The state that an arrival returns is its phase's parity.
template <bool kDrops>
Execute arrive(Statement& statement) {
  const Space space = take_barrier_space(statement);
  const bool expects_bytes = statement.take("expect_tx");
  statement.take("noComplete");
  const bool has_count = !expects_bytes && statement.operands.size() == 3;
  const Operand state = statement[0], address = statement[1], last = statement.operands.back();
  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      MemoryBarrier& barrier = barrier_at(warp, space, address, lane);
      const uint32_t parity = barrier.parity(), count = has_count ? warp.get(last, lane) : 1;
      if (expects_bytes) barrier.expect_bytes(warp.get(last, lane));
      if (kDrops) barrier.drop(count);
      barrier.arrive(count);
      warp.set(state, lane, parity);
    });
  };
}

// try_wait may block for as long as it likes, so here it does until some lane succeeds.
template <bool kBlocks>
Execute wait(Statement& statement) {
  const Space space = take_barrier_space(statement);
  statement.take("parity");
  const Operand result = statement[0], address = statement[1], phase = statement[2];
  return [=](Warp& warp, LaneMask lanes) {
    LaneMask done = 0;
    const MemoryBarrier* barrier = nullptr;
    uint64_t last_address = 0;
    for_each_lane(lanes, [&](int lane) {
      const uint64_t own = warp.address_of(address, lane);
      if (!barrier || own != last_address) barrier = &barrier_at(warp, space, address, lane);
      last_address = own;
      done |= LaneMask{barrier->has_completed(warp.get(phase, lane))} << lane;
    });
    if (kBlocks && !done) return warp.stall("the mbarrier", last_address);
    for_each_lane(lanes, [&](int lane) { warp.set(result, lane, contains(done, lane)); });
    if (!kBlocks) warp.poll(last_address << 32 | done);
  };
}

}  // namespace

void add_synchronization_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["bar"] = add["barrier"] = named_barrier;
  add["mbarrier.init"] = changing(MemoryBarrier::initialize);
  add["mbarrier.inval"] =
      changing([](uint8_t* bytes, uint32_t) { std::memset(bytes, kGarbage, 8); });
  add["mbarrier.expect_tx"] =
      changing([](uint8_t* bytes, int64_t count) { MemoryBarrier::at(bytes).expect_bytes(count); });
  add["mbarrier.complete_tx"] = changing(
      [](uint8_t* bytes, int64_t count) { MemoryBarrier::at(bytes).expect_bytes(-count); });
  add["mbarrier.arrive"] = arrive<false>;
  add["mbarrier.arrive_drop"] = arrive<true>;
  add["mbarrier.try_wait"] = wait<true>;
  add["mbarrier.test_wait"] = wait<false>;
}

}  // namespace fmha::emulator
