// A consumer warpgroup's GEMMs on the quarters that stream by, and its half of a tile's gradient.
#pragma once

#include "arch/wgmma.cuh"
#include "kernels/common/tile/backward/confinement.cuh"
#include "kernels/common/tile/backward/epilogue.cuh"
#include "kernels/sm90/wide_backward/config.cuh"

namespace fmha::sm90_wide_backward {

template <class Config, Role kRole, Warpgroup kWarpgroup>
class Gemms {
 public:
  using Element = typename Config::Element;
  using Step = Announcement<Config>;
  using Square = Fragment<kBlock>;
  using Operand = PackedFragment<Element, kBlock>;

  FMHA_DEVICE Gemms(const Params& params, SharedStorage<Config>& shared, int first_row)
      : params_(params), shared_(shared), first_row_(first_row) {}

  FMHA_DEVICE Layout<Config, kRole> layout() const {
    return Layout<Config, kRole>(params_.problem.forward);
  }

  // Passes over the other warpgroup's quarters.
  FMHA_DEVICE void skip(int count) {
    stage_ += count;
    if (stage_ >= Own::kStages) stage_ -= Own::kStages;
  }

  FMHA_DEVICE void clear() { gradient_[0] = {}, gradient_[1] = {}; }

  // S^T for the leader, and dP^T for the follower. `when_issued` runs under its last quarter.
  template <class WhenIssued>
  FMHA_DEVICE void product(Square& acc, const Step& step, WhenIssued when_issued) {
    const int count = kWarpgroup == kLeader ? layout().of_qk : layout().of_dp;
    if (any_lane(step.is_first)) wait_for_resident(step);
    const auto issue = [&](int quarter) {
      const int stage = take();
      const auto streamed = wgmma::k_major(shared_.buffers, Own::kResidents + stage);
      const auto resident = wgmma::k_major(shared_.buffers, kWarpgroup * kQuarters + quarter);
      constexpr bool kStreamsKeys = kRole == Role::kDq;
      wgmma::gemm_ss<Element>(acc.values, kStreamsKeys ? streamed : resident,
                              kStreamsKeys ? resident : streamed, quarter > 0);
      return stage;
    };
    int stage = issue(0);
#pragma unroll 1
    for (int quarter = 1; quarter < count; ++quarter) {
      const int before = stage;
      stage = issue(quarter);
      wgmma::wait<1>();
      release(before);
    }
    when_issued();
    wgmma::wait<0>(acc.values);
    release(stage);
    if (any_lane(step.is_last)) shared_.resident_pipelines[kWarpgroup].release(resident_state_);
    __syncwarp();
  }

  // Adds the product of P or dS with the warpgroup's quarters.
  FMHA_DEVICE void accumulate(Operand& left) {
    const auto issue = [&](Fragment<Quarter::kColumns>& acc) {
      const int stage = take();
      wgmma::gemm_rs<Element>(acc.values, left.words,
                              wgmma::mn_major(shared_.buffers, Own::kResidents + stage));
      return stage;
    };
    if (layout().of_gradient[kWarpgroup] == 2) {
      const int first = issue(gradient_[0]), second = issue(gradient_[1]);
      wgmma::wait<1>(gradient_[0].values);
      release(first);
      wgmma::wait<0>(gradient_[1].values, left.words);
      release(second);
    } else {
      const int only = issue(gradient_[0]);
      wgmma::wait<0>(gradient_[0].values, left.words);
      release(only);
    }
    __syncwarp();
  }

  FMHA_DEVICE void store(const Step& step) {
    const DkvEpilogue<Config> results = {params_.problem, step.tile, first_row_};
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int column = (2 * index + kWarpgroup) * Quarter::kColumns;
      if constexpr (kRole == Role::kDv) results.store_dv(gradient_[index], column);
      if constexpr (kRole == Role::kDk) results.store_dk(gradient_[index], column);
      if constexpr (kRole == Role::kDq) store_dq(gradient_[index], step, column);
    }
    __syncwarp();
  }

 private:
  using Own = Layout<Config, kRole>;

  // Waits for the next quarter, and returns its stage.
  FMHA_DEVICE int take() {
    const int stage = stage_;
    shared_.stage_full[kWarpgroup][stage].wait(phases_ >> stage & 1);
    phases_ ^= 1 << stage;
    skip(1);
    return stage;
  }

  FMHA_DEVICE void release(int stage) {
    if (lane_index() == 0) shared_.stage_empty[stage].arrive();
  }

  // A warp's MMAs read only its own keys.
  FMHA_DEVICE void wait_for_resident(const Step& step) {
    shared_.resident_pipelines[kWarpgroup].wait(resident_state_);
    resident_state_.advance();
    if (kRole == Role::kDq || !params_.problem.confines_nan()) return;
    bool wrote = false;
#pragma unroll 1
    for (int quarter = 0; quarter < kQuarters; ++quarter)
      wrote |=
          saturate_rows<Element>(shared_.buffers[kWarpgroup * kQuarters + quarter], first_row_);
    if (wrote) fence_proxy_async(), has_huge_keys(params_.problem, step.tile) = true;
    __syncwarp();
  }

  FMHA_DEVICE void store_dq(Fragment<Quarter::kColumns>& acc, const Step& step, int column) const {
    const BackwardProblem& problem = params_.problem;
    const ForwardProblem& forward = problem.forward;
    const BackwardTile& tile = step.tile;
    const auto token_of = [&](int row) {
      return step.place.block * kBlock + first_row_ + row_in_warp(row);
    };
    const float factor = problem.dq_factor(tile.batch, tile.key_head);
    acc.scale_rows({factor, factor});
    acc.clear_rows({!problem.may_see_a_key(tile.batch, token_of(0)),
                    !problem.may_see_a_key(tile.batch, token_of(1))});
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int64_t index = forward.row_index(tile.batch, token_of(row), tile.first_head);
      store_row<Element>(problem.dq_type, problem.dq, index * forward.head_size + column,
                         token_of(row) < forward.queries ? forward.head_size - column : 0, acc,
                         row);
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const int first_row_;
  int stage_ = 0;
  uint32_t phases_ = 0;  // A bit for each stage.
  PipelineState<1> resident_state_;
  Fragment<Quarter::kColumns> gradient_[2];
};

}  // namespace fmha::sm90_wide_backward
