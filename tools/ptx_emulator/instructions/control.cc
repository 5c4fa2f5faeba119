// Branches, exits, and instructions that change nothing here.
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {
namespace {

Execute branch(Statement& statement) {
  statement.take("uni");
  if (statement[0].kind != Operand::kLabel) fail("expected a label");
  return [target = statement[0].value](Warp& warp, LaneMask lanes) { warp.jump(lanes, target); };
}

Execute branch_by_table(Statement& statement) {
  statement.take("uni");
  return [index = statement[0], targets = statement[1].elements](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const uint64_t choice = warp.get(index, lane);
      if (choice >= targets.size()) fail("there is no branch target ", choice);
      warp.jump(1u << lane, targets[choice].value);
    });
  };
}

Execute exit(Statement& statement) {
  statement.take("uni");
  return [](Warp& warp, LaneMask lanes) {
    if (!warp.products.entries().empty()) fail("the warp exits during a wgmma");
    for_each_lane(lanes, [&](int lane) {
      finish_small_copies(warp, lane, warp.small_copies[lane].pushed());
      finish_bulk_stores_at_exit(warp, lane);
    });
    warp.exit(lanes);
  };
}

Execute trap(Statement&) {
  return [](Warp&, LaneMask) { fail("trap"); };
}

Execute sleep(Statement& statement) {
  statement.take_type();
  return [](Warp& warp, LaneMask) { warp.poll(0); };
}

// One warp runs at a time and there are no caches, so hints and fences have nothing to do.
Execute no_effect(Statement& statement) {
  statement.words.clear();
  return [](Warp&, LaneMask) {};
}

}  // namespace

void add_control_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["bra"] = branch;
  add["brx.idx"] = branch_by_table;
  add["ret"] = add["exit"] = exit;
  add["trap"] = trap;
  add["nanosleep"] = sleep;
  for (const char* name : {"fence", "membar", "prefetch", "prefetchu", "cp.async.bulk.prefetch",
                           "createpolicy", "griddepcontrol", "setmaxnreg", "wgmma.fence"}) {
    add[name] = no_effect;
  }
}

}  // namespace fmha::emulator
