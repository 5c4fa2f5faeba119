// Loads, stores and atomics. Like the GPU, they take the host to be little-endian.
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/lanewise.h"

namespace fmha::emulator {
namespace {

// Where each lane's vector lies.
struct Place {
  Space space;
  Type type;
  Operand address;
  size_t bytes;

  Place(Statement& statement, const Operand& address)
      : space(take_space(statement)), type(statement.take_type()), address(address) {
    bytes = type.bytes() << (1 + statement.take_one_of({"v2", "v4", "v8"}));
    ignore_memory_hints(statement);
  }

  std::vector<Operand> elements_of(const Operand& vector) const {
    std::vector<Operand> elements = vector.as_list();
    if (elements.size() * type.bytes() != bytes) fail("the vector has the wrong length");
    return elements;
  }

  PerLane<uint8_t*> locate(Warp& warp, LaneMask lanes, Access access) const {
    PerLane<uint8_t*> places;
    const bool may_differ = space == Space::kLocal || space == Space::kGeneric;
    uint8_t* last_place = nullptr;
    uint64_t last_address = 0;
    for_each_lane(lanes, [&](int lane) {
      const uint64_t own = warp.address_of(address, lane);
      if (may_differ || !last_place || own != last_address) {
        last_place = warp.locate(space, last_address = own, lane, bytes, bytes, access);
      }
      places[lane] = last_place;
    });
    return places;
  }
};

// Calls `make` with a zero of the integer type that an element is moved as.
template <class Make>
Execute with_element(Type type, Make make) {
  if (type.bits == 8) return type.is_signed() ? make(int8_t{}) : make(uint8_t{});
  return with_integer({type.is_signed() ? Type::kSigned : Type::kBits, 8 * type.bytes()}, make);
}

// Tells the warp what a spinning loop would look at.
void poll(Warp& warp, LaneMask lanes, const Place& place, const Operand& result) {
  uint64_t digest = 0;
  for_each_lane(lanes, [&](int lane) {
    digest = (digest * 31 + warp.address_of(place.address, lane)) * 31 + warp.get(result, lane);
  });
  warp.poll(digest);
}

Execute load(Statement& statement) {
  const bool polls = statement.take_one_of({"volatile", "relaxed", "acquire", "cv"}) >= 0;
  const Place place(statement, statement[1]);
  const std::vector<Operand> targets = place.elements_of(statement[0]);
  return with_element(place.type, [&](auto zero) -> Execute {
    using T = decltype(zero);
    return [=](Warp& warp, LaneMask lanes) {
      const auto sources = place.locate(warp, lanes, Access::kRead);
      for (size_t index = 0; index < targets.size(); ++index) {
        for_each_lane(lanes, [&](int lane) {
          warp.set(targets[index], lane, read_as<T>(sources[lane] + index * sizeof(T)));
        });
      }
      if (polls) poll(warp, lanes, place, targets[0]);
    };
  });
}

Execute store(Statement& statement) {
  const Place place(statement, statement[0]);
  const std::vector<Operand> sources = place.elements_of(statement[1]);
  return with_element(place.type, [&](auto zero) -> Execute {
    using T = decltype(zero);
    return [=](Warp& warp, LaneMask lanes) {
      const auto targets = place.locate(warp, lanes, Access::kWrite);
      for (size_t index = 0; index < sources.size(); ++index) {
        for_each_lane(lanes, [&](int lane) {
          const T value = warp.get(sources[index], lane, sizeof(T));
          std::memcpy(targets[lane] + index * sizeof(T), &value, sizeof(T));
        });
      }
    };
  });
}

// atom gives the old value, and red does not.
template <bool kReturns>
Execute atomic(Statement& statement) {
  const Place place(statement, statement[kReturns]);
  const bool compares = statement.take("cas");
  const Combine combine = compares ? Combine() : take_combination(statement, place.type);
  const auto results = place.elements_of(statement[kReturns ? 0 : 1]);
  const auto sources = place.elements_of(statement[1 + kReturns]);
  const Operand replacement = statement.operands.back();
  const int bytes = place.type.bytes();
  return [=](Warp& warp, LaneMask lanes) {
    const auto targets = place.locate(warp, lanes, Access::kWrite);
    for_each_lane(lanes, [&](int lane) {
      for (size_t index = 0; index < sources.size(); ++index) {
        const uint64_t operand = warp.get(sources[index], lane, bytes) & low_bits(8 * bytes);
        uint64_t old = 0;
        std::memcpy(&old, targets[lane] + index * bytes, bytes);
        const uint64_t value = !compares        ? combine(old, operand)
                               : old == operand ? warp.get(replacement, lane, bytes)
                                                : old;
        std::memcpy(targets[lane] + index * bytes, &value, bytes);
        if (kReturns) warp.set(results[index], lane, old);
      }
    });
    if (kReturns) poll(warp, lanes, place, results[0]);
  };
}

Execute convert_address(Statement& statement) {
  const bool leaves_generic = statement.take("to");
  const uint64_t window = window_of(take_space(statement));
  statement.require_one_of({"u64"});
  return lanewise_in<uint64_t, 1>(statement.operands, [=](uint64_t address) {
    return leaves_generic ? address - window : address + window;
  });
}

Execute test_space(Statement& statement) {
  const Space space = take_space(statement);
  return lanewise<uint32_t, uint64_t>(statement.operands,
                                      [=](uint64_t address) { return space_of(address) == space; });
}

// Where one of a lane's two elements lies in an 8 by 8 matrix.
struct MatrixElement {
  int row, column;

  MatrixElement(int lane, int half, bool is_transposed)
      : row(lane / 4), column(lane % 4 * 2 + half) {
    if (is_transposed) std::swap(row, column);
  }
};

// ldmatrix and stmatrix. Each eight lanes give the rows of one matrix.
template <Access kAccess>
Execute move_matrices(Statement& statement) {
  constexpr bool kStores = kAccess == Access::kWrite;
  statement.ignore({"m8n8", "b16", "x1", "x2", "x4"});
  const bool is_transposed = statement.take("trans");
  const Space space = take_space(statement);
  const Operand address = statement[!kStores];
  const std::vector<Operand> matrices = statement[kStores].as_list();
  return [=](Warp& warp, LaneMask) {
    PerLane<uint8_t*> rows;
    for (size_t lane = 0; lane < 8 * matrices.size(); ++lane) {
      rows[lane] = warp.locate(space, address, lane, 16, 16, kAccess);
    }
    for (size_t matrix = 0; matrix < matrices.size(); ++matrix) {
      uint16_t* const halves = warp.values<uint16_t>(matrices[matrix].slot);
      for (int index = 0; index < 2 * kLanes; ++index) {
        const MatrixElement element(index / 2, index % 2, is_transposed);
        uint8_t* const place = rows[8 * matrix + element.row] + 2 * element.column;
        kStores ? std::memcpy(place, halves + index, 2) : std::memcpy(halves + index, place, 2);
      }
    }
  };
}

Execute transpose_matrix(Statement& statement) {
  statement.ignore({"m8n8", "trans", "b16"});
  return [target = statement[0].slot, source = statement[1].slot](Warp& warp, LaneMask) {
    const auto matrix = read_as<std::array<uint16_t, 2 * kLanes>>(warp.values<uint16_t>(source));
    for (int index = 0; index < 2 * kLanes; ++index) {
      const MatrixElement element(index / 2, index % 2, true);
      warp.values<uint16_t>(target)[index] = matrix[8 * element.row + element.column];
    }
  };
}

}  // namespace

void add_memory_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["ld"] = add["ldu"] = load;
  add["st"] = store;
  add["atom"] = atomic<true>;
  add["red"] = atomic<false>;
  add["cvta"] = convert_address;
  add["isspacep"] = test_space;
  add["ldmatrix"] = move_matrices<Access::kRead>;
  add["stmatrix"] = move_matrices<Access::kWrite>;
  add["movmatrix"] = transpose_matrix;
}

}  // namespace fmha::emulator
