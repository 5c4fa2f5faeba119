// Register allocation: short-lived PTX registers share slots.
#include "ptx_emulator/slots.h"

#include <cstring>
#include <unordered_map>

#include "ptx_emulator/memory.h"

namespace fmha::emulator {
namespace {

struct Life {
  int first_label;
  size_t last_statement;
  // Written before it is read, with no way into the statements between.
  bool is_temporary;
  int slot = -1;
};

template <class Visit>
void visit_registers(Operand& operand, bool is_written, Visit& visit) {
  if (operand.kind == Operand::kRegister) visit(operand, is_written);
  for (Operand& element : operand.elements) {
    visit_registers(element, is_written && operand.kind == Operand::kList, visit);
  }
}

// Sources come first. The few first operands that are only read, such as a barrier's number, were
// written before, so taking them for destinations does no harm.
template <class Visit>
void for_each_register(Statement& statement, Visit visit) {
  if (statement.guard) visit_registers(*statement.guard, false, visit);
  for (size_t index = statement.operands.size(); index-- > 0;) {
    visit_registers(statement.operands[index], index == 0 && !statement.guard, visit);
  }
}

std::unordered_map<int64_t, Life> find_lives(std::vector<Statement>& statements) {
  std::unordered_map<int64_t, Life> lives;
  int label = 0;
  for (size_t index = 0; index < statements.size(); ++index) {
    label += statements[index].is_branch_target;
    const bool uses_registers_later = statements[index].words[0] == "wgmma";
    for_each_register(statements[index], [&](const Operand& operand, bool is_written) {
      Life& life = lives.try_emplace(operand.value, Life{label, index, is_written}).first->second;
      life.last_statement = index;
      life.is_temporary &= life.first_label == label && !uses_registers_later;
    });
  }
  return lives;
}

}  // namespace

void assign_slots(std::vector<Statement>& statements, std::vector<Slot>& slots) {
  Slot garbage;
  std::memset(&garbage, kGarbage, sizeof(garbage));
  auto lives = find_lives(statements);
  std::vector<int> free_by_width[2];
  for (size_t index = 0; index < statements.size(); ++index) {
    for_each_register(statements[index], [&](Operand& operand, bool) {
      Life& life = lives.at(operand.value);
      std::vector<int>& free = free_by_width[operand.is_wide];
      if (life.slot < 0 && life.is_temporary && !free.empty()) {
        life.slot = free.back();
        free.pop_back();
      } else if (life.slot < 0) {
        life.slot = slots.size();
        slots.insert(slots.end(), 1 + operand.is_wide, garbage);
      }
      operand.slot = life.slot;
    });
    for_each_register(statements[index], [&](const Operand& operand, bool) {
      Life& life = lives.at(operand.value);
      if (!life.is_temporary || life.last_statement != index) return;
      free_by_width[operand.is_wide].push_back(life.slot);
      life.is_temporary = false;  // The statement may name it twice.
    });
  }
}

}  // namespace fmha::emulator
