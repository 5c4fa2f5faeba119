// Sizes and shared memory of the decode kernel.
#pragma once

#include "arch/cache_bytes.cuh"
#include "arch/mbarrier.cuh"
#include "arch/pipeline.cuh"
#include "arch/smem_tile.cuh"
#include "kernels/decode/instances.h"

namespace fmha::decode {

// One kernel serves all cache types of a width. A head size above the value size is MLA's.
template <int kCacheBytes, int kHeadSizeLimit, int kValueSizeLimit, int kWarps, int kSharedBytes>
struct Config {
  static constexpr int kHeadSize = kHeadSizeLimit, kValueSize = kValueSizeLimit;
  static constexpr bool kIsMla = kHeadSize > kValueSize;
  static constexpr bool kIs8Bit = kCacheBytes == 1;
  // P at the row max is 2^kGain, since float16 has little range below one.
  static constexpr int kGain = 14;

  static constexpr int kConsumerWarps = kWarps, kProducerWarps = kWarps / 2;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kThreads = kConsumerThreads + kProducerWarps * kWarpSize;
  // Hopper's CTA leaves its SM the registers for one of the append kernel, beside which it starts.
  static constexpr bool kMovesRegisters = kProducerWarps == kWarpgroupWarps;
  static constexpr int kConsumerRegisters = 184, kProducerRegisters = 64;
  static constexpr int kRegisters =
      kMovesRegisters ? (2 * kConsumerRegisters + kProducerRegisters) / 3 : 255;
  static constexpr int kTeamWarps = decode_team_warps(kValueSize), kTeams = kWarps / kTeamWarps;

  // A row of a stage is one key with its value. A stage is about 8 KB for each consumer warp.
  static constexpr int kElementBytes = kCacheBytes;
  static constexpr int kValueOffset = kIsMla ? 0 : kHeadSize * kElementBytes;
  static constexpr int kRowBytes = kValueOffset + kHeadSize * kElementBytes;
  static constexpr int kStageBlocks = kTeams * ceil_div(512 * kTeamWarps, kRowBytes);
  static_assert((kStageBlocks & kStageBlocks - 1) == 0, "the producer finds a row's key by a mask");
  using Schedule = DecodeSchedule<kStageBlocks, kTeams, kDecodeBlockKeys * kRowBytes>;
  using Stage = SmemTile<Schedule::kStageKeys, kRowBytes / 2>;

  static constexpr int kScales = kIs8Bit ? Stage::kRows : 2;
  static constexpr int kExchanges = kTeamWarps > 1 ? 2 : 0;
  static constexpr int kStages = min<int>(
      3, (kSharedBytes - 2560 - kExchanges * kWarps * 1024) / (sizeof(Stage) + 8 * kScales));
  static_assert(kStages >= 2);
  using State = PipelineState<kStages>;
  static constexpr int kSplitSlots = 8;
  // The producer announces a step ahead, and the consumers combine after their last release.
  static_assert(kSplitSlots >= kStages + 3);

  // Calls `visit` with the tag of the type that keys or values have in shared memory.
  template <class Visit>
  static FMHA_DEVICE void with_stored_type(DataType type, Visit visit) {
    if constexpr (kIs8Bit) {
      with_byte_type(type, visit);
    } else if (type == DataType::kBfloat16) {
      visit(TypeTag<Bfloat16>{});
    } else {
      visit(TypeTag<Float16>{});
    }
  }
};

template <class Config>
struct SharedStorage {
  typename Config::Stage stages[Config::kStages];
  alignas(8) float key_scales[Config::kStages][Config::kScales],
      value_scales[Config::kStages][Config::kScales];
  // Each warp's share of S, for its team. Blocks alternate between two buffers.
  float4 scores[max(Config::kExchanges * Config::kConsumerWarps, 1)]
               [Config::kExchanges ? 2 * kWarpSize : 1];
  RowState states[Config::kTeams][kDecodeTeamRows];

  Mbarrier full[Config::kStages], empty[Config::kStages];
  alignas(4) bool has_bad_page[Config::kStages][4];  // By producer warp.
  // The first producer warp announces splits in a ring, and then one whose `count` is 0. Each has a
  // stage, which keeps that warp from lapping the consumers.
  DecodeSplit splits[Config::kSplitSlots];
  Mbarrier announced[Config::kSplitSlots];
  typename Config::Schedule schedule;
  DecodeStart start;
  int4 of_warps[Config::kThreads / kWarpSize];  // Their surveys, and their steps.
  bool has_steps, combines;

  // A whole warp.
  FMHA_DEVICE void initialize() {
    const int lane = lane_index();
    if (lane < Config::kSplitSlots) announced[lane].init(1);
    if (lane >= Config::kStages) return;
    full[lane].init(Config::kProducerWarps * (kWarpSize + 1));
    empty[lane].init(Config::kConsumerWarps);
    reinterpret_cast<int&>(has_bad_page[lane]) = 0;
  }
};

}  // namespace fmha::decode
