// The tensor memory accelerator (TMA): copies of consecutive bytes, or of a tensor's boxes.
//
// A load's target holds garbage until it lands. A store reads its source when the program waits for
// that, and writes when the program waits for all of it.
#include "ptx_emulator/block.h"
#include "ptx_emulator/fault.h"
#include "ptx_emulator/instructions/access.h"
#include "ptx_emulator/instructions/table.h"
#include "ptx_emulator/numbers.h"
#include "ptx_emulator/tensor_map.h"

namespace fmha::emulator {
namespace {

using Chunk = TensorMap::Chunk;

struct Transfer {
  uint8_t* shared;
  size_t bytes;
  std::vector<Chunk> chunks;
  Type element;
};

// Works out one lane's transfer.
using Describe = std::function<Transfer(Warp&, int)>;

Describe describe_bytes(Operand shared, Operand global, Operand size, Access access, Type element) {
  return [=](Warp& warp, int lane) {
    const uint32_t bytes = warp.get(size, lane);
    if (bytes % 16 != 0) fail("misaligned bulk copy of ", bytes, " bytes");
    return Transfer{warp.locate(Space::kShared, shared, lane, bytes, 16, Access::kWrite),
                    bytes,
                    {{warp.locate(Space::kGlobal, global, lane, bytes, 16, access), 0, bytes}},
                    element};
  };
}

Describe describe_box(Operand shared, Operand tensor, size_t rank, Access access) {
  if (tensor.elements.size() != 2 || tensor.elements[1].elements.size() != rank) {
    fail("expected a tensor map and ", rank, " coordinates");
  }
  return [=](Warp& warp, int lane) {
    const auto map =
        read_as<TensorMap>(warp.locate(Space::kGeneric, tensor, lane, 128, 64, Access::kRead));
    if (map.mark != TensorMap::kMark || map.rank != rank) fail("no tensor map of rank ", rank);
    TensorMap::Coordinates origin{};
    for (size_t axis = 0; axis < rank; ++axis) {
      origin[axis] = warp.get(tensor.elements[1].elements[axis], lane);
    }
    const size_t bytes = map.box_bytes();
    return Transfer{
        warp.locate(Space::kShared, shared, lane, bytes, 128, Access::kWrite), bytes,
        map.chunks(origin, warp.address_of(shared, lane), warp.block().launch().memory, access),
        map.element};
  };
}

Execute load(Describe describe, Operand barrier_address) {
  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      Transfer transfer = describe(warp, lane);
      MemoryBarrier& barrier = barrier_at(warp, Space::kShared, barrier_address, lane);
      std::memset(transfer.shared, kGarbage, transfer.bytes);
      warp.block().land_later([transfer = std::move(transfer), &barrier] {
        std::memset(transfer.shared, 0, transfer.bytes);
        for (const Chunk& chunk : transfer.chunks) {
          std::memcpy(transfer.shared + chunk.shared_offset, chunk.global, chunk.bytes);
        }
        barrier.expect_bytes(-static_cast<int64_t>(transfer.bytes));
      });
    });
  };
}

template <class Bits>
void reduce(const Chunk& chunk, const uint8_t* source, const Combine& combine) {
  for (size_t byte = 0; byte < chunk.bytes; byte += sizeof(Bits)) {
    const Bits value = combine(read_as<Bits>(chunk.global + byte), read_as<Bits>(source + byte));
    std::memcpy(chunk.global + byte, &value, sizeof(Bits));
  }
}

void write(const Transfer& transfer, const uint8_t* staged, const Combine& combine) {
  const int bytes = transfer.element.bytes();
  for (const Chunk& chunk : transfer.chunks) {
    const uint8_t* const source = staged + chunk.shared_offset;
    if (!combine) {
      std::memcpy(chunk.global, source, chunk.bytes);
    } else {
      (bytes == 2   ? reduce<uint16_t>
       : bytes == 4 ? reduce<uint32_t>
                    : reduce<uint64_t>)(chunk, source, combine);
    }
  }
}

// A tensor's type is known only at run time, so `reduction` keeps the statement's operation.
Execute store(Describe describe, std::optional<Statement> reduction) {
  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const Transfer transfer = describe(warp, lane);
      Combine combine;
      if (auto words = reduction) {
        if (transfer.element.bits < 16) fail("bytes cannot be reduced");
        combine = take_combination(*words, transfer.element);
      }
      warp.bulk_stores[lane].push({transfer.shared, transfer.bytes, [=](const uint8_t* staged) {
                                     write(transfer, staged, combine);
                                   }});
    });
  };
}

template <bool kIsTensor, bool kReduces>
Execute start_copy(Statement& statement) {
  ignore_memory_hints(statement);
  const Space target = take_space(statement), source = take_space(statement);
  const bool loads = target == Space::kShared;
  if (source != (loads ? Space::kGlobal : Space::kShared) || (loads && kReduces)) {
    fail("unknown instruction: no such direction");
  }
  statement.require_one_of({loads ? "mbarrier::complete_tx::bytes" : "bulk_group"});
  const Operand shared = statement[!loads], global = statement[loads];
  const Access access = loads ? Access::kRead : Access::kWrite;
  Describe describe;
  if (kIsTensor) {
    statement.take("tile");
    const int rank = 1 + statement.require_one_of({"1d", "2d", "3d", "4d", "5d"});
    describe = describe_box(shared, global, rank, access);
  } else {
    const Type element = kReduces ? statement.take_type() : Type{Type::kBits, 8};
    describe = describe_bytes(shared, global, statement[2], access, element);
  }
  if (loads) return load(describe, statement.operands.back());
  if (!kReduces) return store(describe, std::nullopt);
  Statement reduction;
  reduction.words = statement.words;
  take_combination(statement, {Type::kUnsigned, 32});
  return store(describe, reduction);
}

void stage(BulkStore& store) {
  if (store.staged.empty()) store.staged.assign(store.source, store.source + store.bytes);
}

constexpr auto kWrite = [](auto entry, auto end) {
  for (; entry != end; ++entry) {
    stage(entry->work);
    entry->work.write(entry->work.staged.data());
  }
};

Execute commit(Statement&) {
  return [](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { warp.bulk_stores[lane].commit(); });
  };
}

Execute wait(Statement& statement) {
  // Bounds the memory of a thread that never waits for its writes.
  constexpr int kMaxUnwrittenGroups = 16;
  const int running = statement.constant(0);
  const int unwritten = running + (statement.take("read") ? kMaxUnwrittenGroups : 0);
  return [=](Warp& warp, LaneMask lanes) {
    if (warp.yield()) return;
    for_each_lane(lanes, [&](int lane) {
      warp.bulk_stores[lane].visit(running, stage);
      warp.bulk_stores[lane].wait(unwritten, kWrite);
    });
  };
}

}  // namespace

void finish_bulk_stores_at_exit(Warp& warp, int lane) {
  GroupQueue<BulkStore>& stores = warp.bulk_stores[lane];
  for (const auto& [store, group] : stores.entries()) {
    if (store.staged.size() < store.bytes) fail("exit before a bulk store has read its source");
  }
  stores.finish_until(stores.pushed(), kWrite);
}

void add_bulk_copy_instructions(InstructionTable& table) {
  auto& add = table.general;
  add["cp.async.bulk"] = start_copy<false, false>;
  add["cp.async.bulk.tensor"] = start_copy<true, false>;
  add["cp.reduce.async.bulk"] = start_copy<false, true>;
  add["cp.reduce.async.bulk.tensor"] = start_copy<true, true>;
  add["cp.async.bulk.commit_group"] = commit;
  add["cp.async.bulk.wait_group"] = wait;
}

}  // namespace fmha::emulator
