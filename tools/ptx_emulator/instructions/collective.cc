// Exchanges between the lanes of a warp.
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/numbers.h"

namespace fmha::emulator {
namespace {

LaneMask all_members(Warp& warp, LaneMask lanes, const Operand& members) {
  const uint32_t* const masks = warp.values<uint32_t>(members.slot);
  LaneMask all = 0, included = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    all |= masks[lane] & -(lanes >> lane & 1);
    included |= masks[lane] & 1u << lane;
  }
  if (lanes & ~included) fail("a lane is not in its own mask of members");
  return all;
}

struct Outcome {
  uint64_t value;
  bool flag = false;  // For a second result, as in d|p.
};

// Waits for the lanes that the last operand names. Then `compute` gives each lane's outcome from
// the warp, the lane and its members.
template <class Compute>
Execute among_members(Statement& statement, Compute compute) {
  statement.require_one_of({"sync"});
  const std::vector<Operand> results = statement[0].as_list();
  const Operand members = statement.operands.back();
  return [=](Warp& warp, LaneMask lanes) {
    if (!warp.gather(all_members(warp, lanes, members))) return;
    PerLane<Outcome> outcomes;
    for_each_lane(lanes, [&](int lane) {
      outcomes[lane] = compute(warp, lane, LaneMask(warp.get(members, lane) & lanes));
    });
    for_each_lane(lanes, [&](int lane) {
      warp.set(results[0], lane, outcomes[lane].value);
      if (results.size() > 1) warp.set(results[1], lane, outcomes[lane].flag);
    });
  };
}

Execute shuffle(Statement& statement) {
  enum { kUp, kDown, kButterfly, kIndex };
  const int mode = statement.require_one_of({"up", "down", "bfly", "idx"});
  statement.take("b32");
  const Operand value = statement[1], choice = statement[2], limits = statement[3];
  return among_members(statement, [=](Warp& warp, int lane, LaneMask members) {
    const int step = warp.get(choice, lane) & 31, packed = warp.get(limits, lane);
    const int segment = packed >> 8 & 31, first = lane & segment;
    const int bound = first | (packed & 31 & ~segment);
    const int wanted = mode == kUp          ? lane - step
                       : mode == kDown      ? lane + step
                       : mode == kButterfly ? lane ^ step
                                            : first | (step & ~segment);
    const bool is_valid = mode == kUp ? wanted >= bound : wanted <= bound;
    const int source = is_valid ? wanted : lane;
    return Outcome{contains(members, source) ? warp.get(value, source) : ~0u, is_valid};
  });
}

Execute vote(Statement& statement) {
  const int mode = statement.require_one_of({"all", "any", "uni", "ballot"});
  statement.take_type();
  return among_members(statement, [=, predicate = statement[1]](Warp& warp, int, LaneMask members) {
    const LaneMask ayes = warp.lanes_where(predicate) & members;
    const LaneMask outcomes[] = {ayes == members, ayes != 0, ayes == 0 || ayes == members, ayes};
    return Outcome{outcomes[mode]};
  });
}

Execute match(Statement& statement) {
  const bool needs_all = statement.require_one_of({"any", "all"});
  statement.take_type();
  const Operand value = statement[1];
  return among_members(statement, [=](Warp& warp, int lane, LaneMask members) {
    LaneMask same = 0;
    for_each_lane(members, [&](int other) {
      same |= LaneMask{warp.get(value, other) == warp.get(value, lane)} << other;
    });
    return Outcome{needs_all && same != members ? 0 : same, same == members};
  });
}

Execute reduce(Statement& statement) {
  const Combine combine = take_combination(statement, statement.take_type());
  return among_members(statement, [=, value = statement[1]](Warp& warp, int, LaneMask members) {
    uint64_t total = warp.get(value, first_lane(members));
    for_each_lane(members & (members - 1),
                  [&](int other) { total = combine(total, warp.get(value, other)); });
    return Outcome{total};
  });
}

Execute elect(Statement& statement) {
  return among_members(statement, [](Warp&, int lane, LaneMask members) {
    return Outcome{uint64_t(first_lane(members)), lane == first_lane(members)};
  });
}

Execute active_mask(Statement& statement) {
  statement.take("b32");
  return
      [result = statement[0]](Warp& warp, LaneMask lanes) { warp.set_all(result, lanes, lanes); };
}

Execute synchronize(Statement& statement) {
  return [members = statement[0]](Warp& warp, LaneMask lanes) {
    warp.meet(all_members(warp, lanes, members));
  };
}

}  // namespace

void add_collective_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["shfl"] = shuffle;
  add["vote"] = vote;
  add["match"] = match;
  add["redux"] = reduce;
  add["elect"] = elect;
  add["activemask"] = active_mask;
  add["bar.warp.sync"] = synchronize;
}

}  // namespace fmha::emulator
