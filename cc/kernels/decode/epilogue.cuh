// The epilogue of the decode kernel, in which all consumer warps share. It merges what the teams
// have summed over their keys, and in the CTA that finishes a tile last, its KV splits.
#pragma once

#include "arch/cp_async.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "kernels/decode/logits.cuh"
#include "kernels/decode/partial.cuh"

namespace fmha::decode {

// How the teams share a tile: by KV head, then by 16 query rows, and the rest by keys.
struct TeamLayout {
  int row_bits, key_bits;

  template <class Config>
  static FMHA_DEVICE TeamLayout of(const typename Config::Schedule& schedule, int rows) {
    constexpr int kTeamBits = (Config::kTeams >= 2) + (Config::kTeams >= 4) + (Config::kTeams >= 8);
    const int row_bits = schedule.row_bits_for(rows);
    return {row_bits, kTeamBits - schedule.head_bits - row_bits};
  }

  FMHA_DEVICE int key_shares() const { return 1 << key_bits; }
  FMHA_DEVICE int key_share(int team) const { return team & (key_shares() - 1); }
  FMHA_DEVICE int first_row(int team) const {
    return (team >> key_bits & ((1 << row_bits) - 1)) * kDecodeTeamRows;
  }
  FMHA_DEVICE int head(int team) const { return team >> (key_bits + row_bits); }
  FMHA_DEVICE int first_team(int head, int row) const {
    return ((head << row_bits) + row / kDecodeTeamRows) << key_bits;
  }
};

template <class Config>
class Epilogue {
 public:
  FMHA_DEVICE Epilogue(const Params& params, SharedStorage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  static FMHA_DEVICE void sync_consumers() { sync_threads(1, Config::kConsumerThreads); }

  // The teams leave their O in the split's last stage, swizzled against bank conflicts.
  static FMHA_DEVICE float* floats_in(typename Config::Stage& stage) {
    static_assert(sizeof(stage) >= Config::kTeams * kTeamFloats * sizeof(float));
    return reinterpret_cast<float*>(&stage);
  }
  static FMHA_DEVICE uint32_t index_of(int team, uint32_t row, int column) {
    return team * kTeamFloats + row * Config::kValueSize + (column ^ row % 4 * 8);
  }
  // By some columns, which share no bit with the first.
  static FMHA_DEVICE uint32_t moved(uint32_t index, int columns) {
    return (index ^ columns % 32) + columns / 32 * 32;
  }

  FMHA_DEVICE void merge_teams(const DecodeSplit& split, TeamLayout layout,
                               typename Config::Stage& stage) const {
    for_each_item(split, layout.key_shares(), [&](auto item, int head, uint32_t row, int column) {
      using Item = decltype(item);
      const int team = layout.first_team(head, row);
      const RowState* const states = &shared_.states[team][row % kDecodeTeamRows];
      const float* const outs = floats_in(stage) + index_of(team, row % kDecodeTeamRows, column);
      constexpr int kMany = min(Config::kTeams, kInFlight / Item::kVectors);
      const Item total = Item::template merged<kMany>(layout.key_shares(), [&](int share) {
        item.state = states[share * kDecodeTeamRows];
        for_each_vector(item, column, [&](float4& vector, int offset) {
          vector = reinterpret_cast<const float4&>(outs[share * kTeamFloats + offset]);
        });
        return item;
      });
      if (split.count == 1) return store(split, head, row, column, total);
      const int index = scratch_row(split, split.index, head, row);
      for_each_vector(total, column, [&](float4 vector, int offset) {
        *scratch_columns(index, column + offset) = vector;
      });
      if (column == 0) params_.scratch.states[index] = total.state;
    });
  }

  FMHA_DEVICE void combine_if_last(const DecodeSplit& split) const {
    if (split.count == 1 || split.finished == 0) return;
    sync_consumers();
    if (split.finished < split.count) {
      if (threadIdx.x == 0) shared_.combines = report(split) == split.count;
      sync_consumers();
      if (!shared_.combines) return;
    }
    const int stride = shared_.schedule.split_rows << shared_.schedule.head_bits;
    for_each_item(split, split.count, [&](auto item, int head, int row, int column) {
      using Item = decltype(item);
      const int first = scratch_row(split, 0, head, row);
      const auto* const states = reinterpret_cast<const char*>(params_.scratch.states + first);
      const auto* const outs = reinterpret_cast<const char*>(scratch_columns(first, column));
      const Item total =
          Item::template merged<kInFlight / Item::kVectors>(split.count, [&](int other) {
            const float2 state = __ldcg(reinterpret_cast<const float2*>(
                fused_row_address(states, other, stride * sizeof(RowState))));
            const auto* const own = reinterpret_cast<const float4*>(
                fused_row_address(outs, other, stride * problem_.value_size * sizeof(float)));
            item.state = {state.x, state.y};
            for_each_vector(item, column,
                            [&](float4& vector, int offset) { vector = __ldcg(own + offset / 4); });
            return item;
          });
      store(split, head, row, column, total);
    });
  }

 private:
  static constexpr int kTeamFloats = kDecodeTeamRows * Config::kValueSize;
  static constexpr int kInFlight = 16;  // Vectors that a thread loads at once.

  // An item is a thread's vectors of four columns, spread evenly over a row.
  template <class Item>
  static constexpr int kRowItems = Config::kValueSize / Item::kVectors / 4;

  template <class Item, class Visit>
  FMHA_DEVICE void for_each_vector(Item& item, int column, Visit visit) const {
#pragma unroll
    for (int vector = 0; vector < Item::kVectors; ++vector) {
      const int offset = 4 * kRowItems<Item> * vector;
      if (vector == 0 || column + offset < problem_.value_size) visit(item.out[vector], offset);
    }
  }

  // `visit` gets an empty one. Each round over the threads waits for its loads, so many rows of few
  // `parts` take larger items.
  template <class Visit>
  FMHA_DEVICE void for_each_item(const DecodeSplit& split, int parts, Visit visit) const {
    using Small = Partial<Config::kTeamWarps>;
    using Large = Partial<min(Config::kValueSize / 32, 4)>;
    const int head_bits = shared_.schedule.head_bits;
    const int rows = split.work.queries * problem_.group_heads << head_bits;
    const auto run = [&](auto empty) {
      constexpr int kItems = kRowItems<decltype(empty)>;
#pragma unroll 1
      for (uint32_t item = threadIdx.x; item < rows * kItems; item += Config::kConsumerThreads) {
        const int column = item % kItems * 4, index = item / kItems;
        if (column < problem_.value_size)
          visit(empty, index & ((1 << head_bits) - 1), index >> head_bits, column);
      }
    };
    if (Config::kTeamWarps == 1 && rows * kRowItems<Small> > Config::kConsumerThreads &&
        parts * Large::kVectors <= kInFlight) {
      run(Large{});
    } else {
      run(Small{});
    }
    __syncwarp();
  }

  FMHA_DEVICE int scratch_row(const DecodeSplit& split, int index, int head, int row) const {
    const auto& schedule = shared_.schedule;
    return ((split.first_partial + index) * schedule.split_rows + row << schedule.head_bits) + head;
  }

  FMHA_DEVICE float4* scratch_columns(int row, int column) const {
    return reinterpret_cast<float4*>(params_.scratch.outs + int64_t{row} * problem_.value_size +
                                     column);
  }

  // Publishes the CTA's partials, and returns how many of the tile's splits are finished.
  FMHA_DEVICE int report(const DecodeSplit& split) const {
    wait_for_prior_kernel();  // It clears the counters.
    int before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(params_.scratch.counters + split.first_cta), "r"(split.finished)
                 : "memory");
    return before + split.finished;
  }

  template <class Item>
  FMHA_DEVICE void store(const DecodeSplit& split, int head, int row, int column,
                         const Item& total) const {
    const QueryRow own = QueryRow::at(params_, row);
    const int64_t index = own.index(problem_, split, head);
    const auto [row_max, sum] = total.state;
    if (column == 0) problem_.lse[index] = row_max + __logf(sum);
    const bool writes_bytes = Config::kIs8Bit && problem_.out_type == DataType::kE4m3;
    float factor = __fdividef(1.f, sum);
    if (__builtin_expect(writes_bytes, false))
      factor =
          __fdividef(factor, params_.step.options.out_scales.at(
                                 split.element, split.first_head + head, own.head_in_group, 1.f));
    // An empty row's sums may be NaN, from a dead query.
    const auto normalized = [&, sum = sum](float value) {
      return sum == 0.f ? 0.f : value * factor;
    };
    for_each_vector(total, column, [&](float4 out, int offset) {
      const float values[] = {normalized(out.x), normalized(out.y), normalized(out.z),
                              normalized(out.w)};
      const int64_t first = index * problem_.value_size + column + offset;
      if (__builtin_expect(writes_bytes, false)) {
        static_cast<uint32_t*>(problem_.out)[first / 4] =
            pack_e4m3(values[0], values[1], values[2], values[3]);
      } else {
        store_rounded(problem_.out_type, problem_.out, first, values);
      }
    });
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
};

}  // namespace fmha::decode
