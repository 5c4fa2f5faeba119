// Builds the instruction table, and looks up a statement's decoder.
#include "ptx_emulator/instructions/table.h"

#include "ptx_emulator/fault.h"
#include "ptx_emulator/warp.h"

namespace fmha::emulator {
namespace {

InstructionTable make_table() {
  InstructionTable table;
  for (const auto add :
       {add_bit_instructions, add_bulk_copy_instructions, add_collective_instructions,
        add_comparison_instructions, add_control_instructions, add_conversion_instructions,
        add_floating_instructions, add_integer_instructions, add_memory_instructions,
        add_mma_instructions, add_small_copy_instructions, add_synchronization_instructions,
        add_wgmma_instructions}) {
    add(table);
  }
  return table;
}

const Decoder& take_decoder(Statement& statement) {
  static const InstructionTable table = make_table();
  const bool is_floating = statement.has_floating_type();
  const Decoder* decoder = nullptr;
  size_t length = 0;
  std::string name;
  for (size_t index = 0; index < statement.words.size(); ++index) {
    name.append(index > 0 ? "." : "").append(statement.words[index]);
    if (is_floating && table.floating.count(name)) {
      decoder = &table.floating.at(name), length = index + 1;
    } else if (table.general.count(name)) {
      decoder = &table.general.at(name), length = index + 1;
    }
  }
  if (!decoder) fail("unknown instruction");
  statement.words.erase(statement.words.begin(), statement.words.begin() + length);
  return *decoder;
}

}  // namespace

Execute decode(Statement& statement) {
  const Decoder& decoder = take_decoder(statement);
  const bool needs_whole_warp = statement.take("aligned");
  if (needs_whole_warp) statement.take("sync");
  Execute execute = decoder(statement);
  if (!statement.words.empty()) fail("unknown instruction modifier .", statement.words[0]);
  if (!needs_whole_warp) return execute;
  return [execute = std::move(execute)](Warp& warp, LaneMask lanes) {
    if (!warp.gather(kAllLanes)) return;
    if (lanes != warp.live_lanes()) fail("only some lanes run an instruction that is .aligned");
    execute(warp, lanes);
  };
}

}  // namespace fmha::emulator
