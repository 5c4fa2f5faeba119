// Producer-consumer pipelines of shared-memory buffers, and the consumer warpgroups' ping-pong.
#pragma once

#include <cutlass/arch/barrier.h>

#include "arch/warp.cuh"

namespace fmha {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A position in a ring of buffers. Each side of a pipeline keeps its own.
template <int kStages>
class PipelineState {
 public:
  PipelineState() = default;

  FMHA_DEVICE explicit PipelineState(uint32_t count) : count_(count) {
    static_assert(kIsPowerOfTwo);
  }

  // As many steps into a ring of another size, which spares a register for a second count.
  template <int kOtherStages>
  FMHA_DEVICE explicit PipelineState(PipelineState<kOtherStages> other)
      : PipelineState(other.count()) {}

  FMHA_DEVICE int stage() const { return kIsPowerOfTwo ? count_ % kStages : count_; }
  FMHA_DEVICE uint32_t phase() const { return kIsPowerOfTwo ? count_ / kStages % 2 : phase_; }

  FMHA_DEVICE uint32_t count() const {
    static_assert(kIsPowerOfTwo);
    return count_;
  }

  FMHA_DEVICE void advance() {
    ++count_;
    if (!kIsPowerOfTwo && count_ == kStages) count_ = 0, phase_ ^= 1;
  }

  // Makes the compiler derive stage and phase again, and not hold them in registers until here.
  FMHA_DEVICE void refresh() { asm volatile("" : "+r"(count_)); }

 private:
  // If so, one free-running count holds both the stage and the phase.
  static constexpr bool kIsPowerOfTwo = (kStages & (kStages - 1)) == 0;

  uint32_t count_ = 0, phase_ = 0;
};

struct BarrierPhase {
  Barrier& barrier;
  uint32_t parity;
};

// For phases that are mostly complete: their trips to shared memory then overlap.
template <class... Phases>
FMHA_DEVICE void wait_for_all(Phases... phases) {
  if (__builtin_expect(!(phases.barrier.test_wait(phases.parity) & ...), false))
    (phases.barrier.wait(phases.parity), ...);
}

template <int kStages>
class Pipeline {
 public:
  FMHA_DEVICE void initialize(int consumer_warps, int producer_arrivals = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(consumer_warps);
    }
  }

  // Waits until the buffer is free, and returns the barrier that says when it is full again.
  FMHA_DEVICE Barrier& acquire(PipelineState<kStages> at) {
    empty_[at.stage()].wait(at.phase() ^ 1);
    return full_[at.stage()];
  }

  // For a warp that finishes a buffer which another has acquired.
  FMHA_DEVICE Barrier& full(PipelineState<kStages> at) { return full_[at.stage()]; }

  // Passes a buffer on with nothing in it. A whole producer warp calls this.
  FMHA_DEVICE void skip(PipelineState<kStages> at) {
    Barrier& full = acquire(at);
    __syncwarp();
    if (lane_index() == 0) full.arrive();
    __syncwarp();
  }

  FMHA_DEVICE void wait(PipelineState<kStages> at) { wait(at.stage(), at.phase()); }
  FMHA_DEVICE void wait(int stage, uint32_t phase) { full_[stage].wait(phase); }

  FMHA_DEVICE BarrierPhase filled(PipelineState<kStages> at) {
    return {full_[at.stage()], at.phase()};
  }

  // Every consumer warp calls this, with all its lanes.
  FMHA_DEVICE void release(PipelineState<kStages> at) { release(at.stage()); }
  FMHA_DEVICE void release(int stage) {
    if (lane_index() == 0) empty_[stage].arrive();
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Ping-pong scheduling: warpgroups alternate on the tensor cores, so that one's softmax runs under
// the others' GEMMs. It uses the named barriers from 0 to kWarpgroups - 1.
template <int kWarpgroups>
class PingPong {
 public:
  FMHA_DEVICE explicit PingPong(int warpgroup)
      : own_(warpgroup), next_(warpgroup + 1 == kWarpgroups ? 0 : warpgroup + 1) {
    if (next_ == 0) arrive();
  }

  FMHA_DEVICE void sync() const { cutlass::arch::NamedBarrier::sync(kThreads, own_); }
  FMHA_DEVICE void arrive() const { cutlass::arch::NamedBarrier::arrive(kThreads, next_); }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;  // One warpgroup waits and one arrives.

  int own_, next_;
};

template <>
class PingPong<1> {
 public:
  FMHA_DEVICE explicit PingPong(int) {}
  FMHA_DEVICE void sync() const {}
  FMHA_DEVICE void arrive() const {}
};

// Stands for __syncthreads() once warp 0 has initialised the barriers. A short call's time is
// mostly that to its first load, so warp 0 waits for no one, and the first warpgroup for no other.
template <int kThreads>
FMHA_DEVICE void start_after_first_warp(int warp) {
  using cutlass::arch::NamedBarrier;
  constexpr int kLoaders = 6, kOthers = 7;  // Named barriers that the consumers do not use.
  constexpr int kOtherThreads = kThreads - kWarpgroupThreads + kWarpSize;
  __syncwarp();
  if (warp == 0) {
    NamedBarrier::arrive(kWarpgroupThreads, kLoaders);
    NamedBarrier::arrive(kOtherThreads, kOthers);
  } else if (warp < kWarpgroupWarps) {
    NamedBarrier::sync(kWarpgroupThreads, kLoaders);
  } else {
    NamedBarrier::sync(kOtherThreads, kOthers);
  }
}

// Needed between ordinary accesses to shared memory and those of TMA or the tensor cores.
FMHA_DEVICE void fence_proxy_async() { cutlass::arch::fence_view_async_shared(); }

}  // namespace fmha
