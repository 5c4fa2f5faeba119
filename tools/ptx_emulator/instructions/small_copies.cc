// cp.async. Its target holds garbage from the start of a copy until it is waited for.
#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/table.h"

namespace fmha::emulator {
namespace {

constexpr auto kLand = [](auto entry, auto end) {
  for (; entry != end; ++entry) {
    const SmallCopy& copy = entry->work;
    std::fill(std::copy_n(copy.source, copy.source_bytes, copy.target), copy.target + copy.bytes,
              0);
  }
};

Execute start_copy(Statement& statement) {
  ignore_memory_hints(statement);
  if (take_space(statement) != Space::kShared || take_space(statement) != Space::kGlobal) {
    fail("unknown instruction: cp.async goes from global to shared memory");
  }
  const Operand target = statement[0], source = statement[1], last = statement.operands.back();
  const uint32_t bytes = statement.constant(2);
  return [=](Warp& warp, LaneMask lanes) {
    // The last operand either says to ignore the source, or how much of it to read.
    const LaneMask ignoring = last.is_predicate ? warp.lanes_where(last) : 0;
    for_each_lane(lanes, [&](int lane) {
      SmallCopy copy = {warp.locate(Space::kShared, target, lane, bytes, bytes, Access::kWrite),
                        nullptr, bytes, contains(ignoring, lane) ? 0 : bytes};
      if (!last.is_predicate) copy.source_bytes = warp.get(last, lane);
      if (copy.source_bytes > bytes) fail("the source is larger than the copy");
      if (copy.source_bytes > 0) {
        copy.source =
            warp.locate(Space::kGlobal, source, lane, copy.source_bytes, bytes, Access::kRead);
      }
      std::memset(copy.target, kGarbage, bytes);
      warp.small_copies[lane].push(copy);
    });
  };
}

Execute commit(Statement&) {
  return [](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { warp.small_copies[lane].commit(); });
  };
}

Execute wait_for_groups(Statement& statement) {
  return [running = statement.constant(0)](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { warp.small_copies[lane].wait(running, kLand); });
  };
}

Execute wait_for_all(Statement&) {
  return [](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      finish_small_copies(warp, lane, warp.small_copies[lane].pushed());
    });
  };
}

Execute arrive_after_copies(Statement& statement) {
  const bool adds_own_arrival = !statement.take("noinc");
  const Space space = take_space(statement);
  statement.take("b64");
  return [=, address = statement[0]](Warp& warp, LaneMask lanes) {
    PerLane<MemoryBarrier*> barriers;
    PerLane<int64_t> marks;
    for_each_lane(lanes, [&](int lane) {
      barriers[lane] = &barrier_at(warp, space, address, lane);
      if (adds_own_arrival) barriers[lane]->add_pending();
      marks[lane] = warp.small_copies[lane].pushed();
    });
    warp.block().land_later([=, &warp] {
      for_each_lane(lanes, [&](int lane) {
        finish_small_copies(warp, lane, marks[lane]);
        barriers[lane]->arrive(1);
      });
    });
  };
}

}  // namespace

void finish_small_copies(Warp& warp, int lane, int64_t mark) {
  warp.small_copies[lane].finish_until(mark, kLand);
}

void add_small_copy_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["cp.async"] = start_copy;
  add["cp.async.commit_group"] = commit;
  add["cp.async.wait_group"] = wait_for_groups;
  add["cp.async.wait_all"] = wait_for_all;
  add["cp.async.mbarrier.arrive"] = arrive_after_copies;
}

}  // namespace fmha::emulator
