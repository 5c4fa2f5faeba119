// The epilogue of the decode kernel, in which all consumer warps share. It merges what the teams
// have summed over their keys, and in the CTA that finishes a tile last, its KV splits.
#pragma once

#include <cfloat>

#include "arch/dependent_launch.cuh"
#include "arch/vectors.cuh"
#include "kernels/decode/logits.cuh"

namespace fmha::decode {

// Four columns of a row, over some of its keys.
struct Partial {
  RowState state = {-FLT_MAX, 0.f};
  float4 out = {};

  // Merges `count` of them in a fixed order, with `kAtOnce` loads in flight.
  template <int kAtOnce, class Load>
  static FMHA_DEVICE Partial merged(int count, Load load) {
    Partial total;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      Partial parts[kAtOnce];
      float row_max = total.state.max;
#pragma unroll
      for (int index = 0; index < kAtOnce; ++index) {
        if (first + index < count) parts[index] = load(first + index);
      }
#pragma unroll
      for (const Partial& part : parts) row_max = fmaxf(row_max, part.state.max);
      Partial sum = {{row_max, 0.f}};
      sum.add(total);
#pragma unroll
      for (const Partial& part : parts) sum.add(part);
      total = sum;
    }
    return total;
  }

 private:
  FMHA_DEVICE void add(const Partial& other) {
    const float weight = __expf(other.state.max - state.max);
    state.sum = fmaf(weight, other.state.sum, state.sum);
    out = {fmaf(weight, other.out.x, out.x), fmaf(weight, other.out.y, out.y),
           fmaf(weight, other.out.z, out.z), fmaf(weight, other.out.w, out.w)};
  }
};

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

  // Where a team leaves its O: in the split's last stage, swizzled against bank conflicts.
  static FMHA_DEVICE float& at(typename Config::Stage& stage, int team, int row, int column) {
    static_assert(sizeof(stage) >=
                  Config::kTeams * kDecodeTeamRows * Config::kValueSize * sizeof(float));
    return reinterpret_cast<float*>(
        &stage)[(team * kDecodeTeamRows + row) * Config::kValueSize + (column ^ row % 8 * 8)];
  }

  FMHA_DEVICE void merge_teams(const DecodeSplit& split, TeamLayout layout,
                               typename Config::Stage& stage) const {
    for_each_item(split, [&](int head, int row, int column) {
      const int first = layout.first_team(head, row), own_row = row % kDecodeTeamRows;
      const Partial total = Partial::merged<Config::kTeams>(layout.key_shares(), [&](int share) {
        return Partial{shared_.states[first + share][own_row],
                       reinterpret_cast<float4&>(at(stage, first + share, own_row, column))};
      });
      if (split.count == 1) return store(split, head, row, column, total);
      const int index = scratch_row(split, split.index, head, row);
      *scratch_columns(index, column) = total.out;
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
    for_each_item(split, [&](int head, int row, int column) {
      store(split, head, row, column, Partial::merged<16>(split.count, [&](int other) {
              const int index = scratch_row(split, other, head, row);
              const float2 state =
                  __ldcg(reinterpret_cast<const float2*>(params_.scratch.states + index));
              return Partial{{state.x, state.y}, __ldcg(scratch_columns(index, column))};
            }));
    });
  }

  // Those that see no key have no tile. Each goes to one warp of the grid, the last CTAs first.
  FMHA_DEVICE void write_idle_sequences() const {
    const int warps = gridDim.x * Config::kConsumerWarps;
    const int own = (gridDim.x - 1 - blockIdx.x) + threadIdx.x / kWarpSize * gridDim.x;
#pragma unroll 1
    for (int sequence = own; sequence < problem_.sequence_count(); sequence += warps) {
      const DecodeSequence work = DecodeSequence::of(problem_, sequence);
      if (!work.keys.empty() || !problem_.is_for_decode_kernel(work.span)) continue;
      const int element = problem_.element_of(sequence),
                rows = work.span.queries * problem_.query_heads;
      const int64_t first = problem_.row_index(element, work.span.first_query, 0);
      const int row_chunks = problem_.value_size * bytes_of(problem_.out_type) / sizeof(uint4);
#pragma unroll 1
      for (int row = lane_index(); row < rows; row += kWarpSize) {
        const int head = row % problem_.query_heads, group = problem_.group_heads;
        problem_.lse[first + row] =
            params_.step.options.sinks.at(element, head / group, head % group, -INFINITY);
      }
#pragma unroll 1
      for (int chunk = lane_index(); chunk < rows * row_chunks; chunk += kWarpSize)
        static_cast<uint4*>(problem_.out)[first * row_chunks + chunk] = {};
    }
    __syncwarp();
  }

 private:
  template <class Visit>
  FMHA_DEVICE void for_each_item(const DecodeSplit& split, Visit visit) const {
    constexpr int kRowItems = Config::kValueSize / 4;
    const int head_bits = shared_.schedule.head_bits;
    const int items = split.work.span.queries * problem_.group_heads * kRowItems << head_bits;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < items; item += Config::kConsumerThreads) {
      const int column = item % kRowItems * 4, index = item / kRowItems;
      if (column < problem_.value_size)
        visit(index & ((1 << head_bits) - 1), index >> head_bits, column);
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

  FMHA_DEVICE void store(const DecodeSplit& split, int head, int row, int column,
                         const Partial& total) const {
    const auto [token, head_in_group] = QueryRow::at(problem_, row);
    const int element = split.element, key_head = split.first_head + head;
    const int64_t index = problem_.row_index(element, split.work.span.first_query + token,
                                             key_head * problem_.group_heads + head_in_group);
    const auto [row_max, sum] = total.state;
    if (column == 0) problem_.lse[index] = row_max + __logf(sum);
    const float factor = __fdividef(
        1.f, sum * params_.step.options.out_scales.at(element, key_head, head_in_group, 1.f));
    // An empty row's sums may be NaN, from a dead query.
    const auto normalized = [&, sum = sum](float value) {
      return sum == 0.f ? 0.f : value * factor;
    };
    const float values[] = {normalized(total.out.x), normalized(total.out.y),
                            normalized(total.out.z), normalized(total.out.w)};
    const int64_t first = index * problem_.value_size + column;
    if (Config::kIs8Bit && problem_.out_type == DataType::kE4m3) {
      static_cast<uint32_t*>(problem_.out)[first / 4] =
          pack_e4m3(values[0], values[1], values[2], values[3]);
    } else {
      store_rounded(problem_.out_type, problem_.out, first, values);
    }
  }

  const Params& params_;
  const ForwardProblem& problem_;
  SharedStorage<Config>& shared_;
};

}  // namespace fmha::decode
