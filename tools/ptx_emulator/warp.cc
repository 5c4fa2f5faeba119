// Runs a warp: divergence, reconvergence, stalls and memory access.
#include "ptx_emulator/warp.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"

namespace fmha::emulator {

Warp::Warp(Block& block, int index)
    : block_(block), kernel_(block.launch().kernel), index_(index), slots_(kernel_.initial_slots) {}

void Warp::start() {
  local_memory_.assign(kLanes * kernel_.local_bytes, kGarbage);
  set_special_registers();
  const int threads = block_.launch().threads.count() - index_ * kLanes;
  live_ = threads >= kLanes ? kAllLanes : (1u << threads) - 1;
  others_ = {{0, live_}};
  observations_.clear();
}

void Warp::set_special_registers() {
  const Launch& launch = block_.launch();
  const Extent threads = launch.threads, blocks = launch.blocks;
  const Extent block = blocks.place_of(block_.index());
  const uint32_t sm = block_.index() % launch.settings.num_sms;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    const Extent thread = threads.place_of(index_ * kLanes + lane);
    const uint32_t own = 1u << lane, below = own - 1, warp = index_;
    const uint32_t specials[] = {thread.x,    thread.y,       thread.z, threads.x,
                                 threads.y,   threads.z,      block.x,  block.y,
                                 block.z,     blocks.x,       blocks.y, blocks.z,
                                 lane,        warp,           own,      below,
                                 below | own, ~(below | own), ~below,   launch.shared_bytes,
                                 sm};
    static_assert(std::size(specials) == std::size(kSpecialRegisters));
    for (size_t slot = 0; slot < std::size(specials); ++slot) {
      slots_[slot].words[lane] = specials[slot];
    }
  }
}

bool Warp::run(int branches) {
  // A time slice that ended halfway round a spinning loop would look like progress.
  constexpr int kLongestSpin = 256;
  if (has_spun_) branches = kLongestSpin;
  for (Path& path : others_) path.waits_for = nullptr;
  has_advanced_ = has_spun_ = has_seen_news_ = false;
  try {
    while (branches-- > 0 && choose_path()) run_path();
  } catch (const Fault& fault) {
    const Instruction& instruction = kernel_.instructions[current_.position];
    fail(fault.what(), "\n  in block ", block_.index(), ", warp ", index_, "\n  at PTX line ",
         instruction.line, ": ", instruction.text);
  }
  return has_seen_news_ || (has_advanced_ && !has_spun_);
}

void Warp::add_path(Path path) {
  if (!path.lanes) return;
  const auto place = std::find_if(others_.begin(), others_.end(), [&](const Path& other) {
    return other.position >= path.position;
  });
  if (place != others_.end() && place->position == path.position) {
    *place = {path.position, path.lanes | place->lanes};
  } else {
    others_.insert(place, path);
  }
}

bool Warp::choose_path() {
  const auto chosen = std::find_if(others_.begin(), others_.end(),
                                   [](const Path& path) { return !path.waits_for; });
  if (chosen == others_.end()) return false;
  current_ = {chosen->position, chosen->lanes};
  others_.erase(chosen);
  return true;
}

void Warp::run_path() {
  const auto ahead = std::find_if(others_.begin(), others_.end(), [&](const Path& other) {
    return other.position > current_.position;
  });
  const int meeting_point = ahead == others_.end() ? -1 : ahead->position;
  const int start = current_.position;
  const Instruction* const instructions = kernel_.instructions.data();
  is_interrupted_ = false;
  do {
    const Instruction& instruction = instructions[current_.position];
    LaneMask lanes = current_.lanes;
    if (instruction.guard) lanes &= lanes_where(*instruction.guard);
    next_position_ = current_.position + 1;
    if (lanes) instruction.execute(*this, lanes);
    current_.position = next_position_;
  } while (!is_interrupted_ && current_.position != meeting_point);
  has_advanced_ |= current_.position != start;
  add_path(current_);
}

void Warp::jump(LaneMask lanes, int target) {
  add_path({target, lanes});
  current_.lanes &= ~lanes;
  is_interrupted_ = true;
}

void Warp::exit(LaneMask lanes) {
  live_ &= ~lanes;
  current_.lanes &= ~lanes;
  is_interrupted_ = true;
}

void Warp::stall(const char* reason, uint64_t address) {
  current_.waits_for = reason, current_.address = address;
  next_position_ = current_.position;
  is_interrupted_ = true;
}

bool Warp::gather(LaneMask members) {
  const LaneMask missing = members & live_ & ~current_.lanes;
  if (missing) stall("the lanes", missing);
  return !missing;
}

void Warp::meet(LaneMask members) {
  const auto has_come = [&](const Path& path) { return path.is_meeting && path.lanes & members; };
  LaneMask absent = members;
  for (const Path& path : others_) absent &= has_come(path) ? ~path.lanes : kAllLanes;
  current_.is_meeting = !gather(absent);
  if (current_.is_meeting || absent == members) return;
  for (const Path& path : std::exchange(others_, {})) {
    add_path(has_come(path) ? Path{path.position + 1, path.lanes} : path);
  }
  is_interrupted_ = true;
}

bool Warp::yield() {
  has_yielded_ = !has_yielded_;
  if (has_yielded_) stall("its turn"), has_advanced_ = true;
  return has_yielded_;
}

void Warp::poll(uint64_t observation) {
  const auto [last, is_first] = observations_.try_emplace(current_.position, observation);
  if (is_first || std::exchange(last->second, observation) != observation) {
    has_seen_news_ = true;
  } else {
    current_.waits_for = "a change in memory";
    has_spun_ = is_interrupted_ = true;
  }
}

std::string Warp::describe_waits() const {
  std::string text;
  for (const Path& path : others_) {
    const Instruction& instruction = kernel_.instructions[path.position];
    text += text_of("\n  block ", block_.index(), ", warp ", index_, ", lanes ",
                    hexadecimal(path.lanes), " wait for ",
                    path.waits_for ? path.waits_for : "their turn",
                    path.address ? " " + hexadecimal(path.address) : "", " at PTX line ",
                    instruction.line, ": ", instruction.text.substr(0, 100));
  }
  return text;
}

LaneMask Warp::lanes_where(const Operand& predicate) {
  const uint32_t* const flags = values<uint32_t>(predicate.slot);
  LaneMask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (flags[lane] & 1) << lane;
  return predicate.is_negated ? ~lanes : lanes;
}

uint8_t* Warp::locate(Space space, uint64_t address, int lane, size_t bytes, size_t alignment,
                      Access access) {
  if (address & (alignment - 1)) {
    fail("misaligned access: ", hexadecimal(address), " is no multiple of ", alignment);
  }
  // A module's .global variables, such as the table of sinf, lie with its constants.
  const bool is_variable = space == Space::kGlobal && space_of(address) == Space::kConstant;
  if (space == Space::kGeneric || is_variable) {
    space = space_of(address);
    address -= window_of(space);
  }
  const Launch& launch = block_.launch();
  if (space == Space::kGlobal) return launch.memory.locate(address, bytes, access);
  if (space == Space::kShared) return block_.shared(address, bytes);

  const auto require_within = [&](const char* name, size_t size) {
    if (address > size || bytes > size - address) {
      fail(name, " access of ", bytes, " bytes at ", address, ", outside its ", size, " bytes");
    }
  };
  if (space == Space::kLocal) {
    require_within("local", kernel_.local_bytes);
    return &local_memory_[lane * kernel_.local_bytes + address];
  }
  if (access == Access::kWrite) fail("write to a parameter or a module's variable");
  const bool is_parameter = space == Space::kParameter;
  const std::vector<uint8_t>& memory = is_parameter ? launch.parameters : kernel_.constant_memory;
  require_within(is_parameter ? "parameter" : "constant", memory.size());
  return const_cast<uint8_t*>(&memory[address]);
}

}  // namespace fmha::emulator
