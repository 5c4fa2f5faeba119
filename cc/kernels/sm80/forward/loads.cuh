// The loads of the portable forward kernel, in which all threads share. Dead rows become zeros.
#pragma once

#include "arch/cp_async.cuh"
#include "kernels/sm80/forward/config.cuh"

namespace fmha::sm80_forward {

template <class Tile>
FMHA_DEVICE RowSource query_source(const ForwardProblem& problem, const Tile& tile,
                                   const void* array) {
  const TilePlace& place = tile.place;
  const int64_t token =
      int64_t{place.batch} * problem.queries + tile.first_query + place.first_token;
  return RowSource::of(
      array, problem.head_size * bytes_of(problem.query_type),
      token * problem.query_steps.token + place.first_head + place.key_head * problem.query_gap, 1);
}

template <class Tile>
FMHA_DEVICE int query_row(const ForwardProblem& problem, const Tile& tile, TileRow row) {
  const int head = tile.head_in_pack(problem, row);
  const bool exists =
      tile.visibility.is_live(tile.place.first_token + row.token) && head < tile.heads;
  return exists ? row.token * problem.query_steps.token + head : -1;
}

// Its rows are the sequence's keys, or all those of a pool.
template <class Tile>
FMHA_DEVICE RowSource key_source(const ForwardProblem& problem, const Tile& tile, const void* array,
                                 const BatchSharing& sharing, int bytes) {
  const int64_t element = sharing.element_for(tile.place.batch);
  if (problem.is_paged()) {
    return RowSource::of(array, bytes, element * problem.pages.pool_rows, 1);
  }
  const RowSteps steps = problem.key_steps;
  const int64_t token = element * problem.keys + tile.first_key;
  return RowSource::of(array, bytes, token * steps.token + tile.place.key_head * steps.head,
                       steps.token);
}

// One thread, for a new tile.
template <class Config>
FMHA_DEVICE void find_sources(const ForwardProblem& problem, const typename Config::Tile& tile,
                              SharedStorage<Config>& shared) {
  shared.key_source = key_source(problem, tile, problem.key, problem.key_batch,
                                 problem.head_size * Config::kKeyBytes);
  shared.value_source = key_source(problem, tile, problem.value, problem.value_batch,
                                   problem.value_size * Config::kKeyBytes);
}

// Gives 16 columns in 16 bits, with the even ones first.
template <class Element>
FMHA_DEVICE void widen_and_sort(DataType type, const uint4* source, uint32_t (&words)[8]) {
  const uint4 low = source[0], high = is_8_bit(type) ? uint4{} : source[1];
  const uint32_t given[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int word = index % 4, odd = index / 4;
    words[index] = type == DataType::kE4m3 ? widen_bytes<Element, E4m3>(given[word], odd)
                   : type == DataType::kInt8
                       ? widen_bytes<Element, Int8>(given[word], odd)
                       : __byte_perm(given[2 * word], given[2 * word + 1], odd ? 0x7632 : 0x5410);
  }
}

// These loads join the next cp.async group.
template <class Config>
FMHA_DEVICE void load_queries(const ForwardProblem& problem, const typename Config::Tile& tile,
                              SharedStorage<Config>& shared) {
  const RowSource source = query_source(problem, tile, problem.query);
  if constexpr (Config::kKeyBytes == 2) {
    cp_async_rows(shared.queries, source, [&](int index) {
      return query_row(problem, tile, shared.tile.rows[copied_row(index)]);
    });
  } else {
    constexpr int kRowUnits = Config::kHeadSize / 16;
#pragma unroll 1
    for (int unit = threadIdx.x; unit < Config::Queries::kRows * kRowUnits;
         unit += kWarpgroupThreads) {
      const int row = unit / kRowUnits, column = unit % kRowUnits * 16;
      const int source_row = query_row(problem, tile, shared.tile.rows[row]);
      uint32_t words[8] = {};
      const int skipped = column * bytes_of(problem.query_type);
      if (source_row >= 0 && skipped < source.bytes) {
        const char* const first = row_address(source.first + skipped, source_row, source.step);
        widen_and_sort<typename Config::Element>(problem.query_type,
                                                 reinterpret_cast<const uint4*>(first), words);
      }
      shared.queries.chunk_at(row, column) = {words[0], words[1], words[2], words[3]};
      shared.queries.chunk_at(row, column + 8) = {words[4], words[5], words[6], words[7]};
    }
  }
}

// Where the keys of a block lie among the rows of their `RowSource`. All threads call all of this.
template <class Config>
class KeyRows {
 public:
  using Tile = typename Config::Tile;

  FMHA_DEVICE KeyRows(const ForwardProblem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {
    look_up_page(tile.blocks.count - 1);
  }

  // For each block in turn, from the last.
  FMHA_DEVICE void find(int block) {
    const Pages& pages = problem_.pages;
    const int key = own_key(block);
    row_ = problem_.is_paged() ? pages.row_of(pages.first_row(0, tile_.place.key_head), page_, key)
                               : key;
    const bool is_live = tile_.live_keys.contains(key);
    if (is_live && row_ == Pages::kNone) *pages.saw_bad_page = true;
    if (!is_live) row_ = Pages::kNone;
    look_up_page(block - 1);
  }

  // For `cp_async_rows`.
  FMHA_DEVICE int operator()(int index) const {
    return __shfl_sync(kAllLanes, row_, index, kOwnRows);
  }

 private:
  static constexpr int kOwnRows = Config::kBlockN / kRowsCopiedAtOnce;

  // Eight lanes copy the same rows, so each finds one of them for all.
  FMHA_DEVICE int own_key(int block) const {
    const uint32_t thread = opaque(threadIdx.x);
    return tile_.blocks.first_key_of(block, Config::kBlockN) +
           copied_row(thread % kOwnRows, thread);
  }

  // A block early, so that no copy waits for the page table.
  FMHA_DEVICE void look_up_page(int block) {
    if (problem_.is_paged())
      page_ = problem_.pages.page_of(tile_.sequence, own_key(block), tile_.live_keys);
  }

  const ForwardProblem& problem_;
  const Tile& tile_;
  int row_, page_ = 0;
};

// Loads a block run's blocks from the last to the first: keys, values, keys, and so on. It keeps
// all buffers filling but the one in use.
template <class Config>
class BlockLoader {
 public:
  using Tile = typename Config::Tile;

  FMHA_DEVICE BlockLoader(const ForwardProblem& problem, const Tile& tile,
                          SharedStorage<Config>& shared)
      : shared_(shared), rows_(problem, tile), block_(tile.blocks.count - 1) {
#pragma unroll
    for (int item = 0; item < kAhead; ++item) start(!Config::kIsMla && item % 2 == 1);
  }

  // These wait for all threads, who must be done with the buffer before.

  FMHA_DEVICE const auto& keys_of(int block) {
    wait_and_start(!Config::kIsMla);
    return shared_.keys[stage_of(block)];
  }

  FMHA_DEVICE auto& values_of(int block) {
    if constexpr (Config::kIsMla) {
      __syncthreads();
      return shared_.keys[stage_of(block)];
    } else {
      wait_and_start(false);
      return shared_.values[stage_of(block)];
    }
  }

 private:
  static constexpr int kAhead = (Config::kIsMla ? 1 : 2) * Config::kStages - 1;

  static FMHA_DEVICE int stage_of(uint32_t block) { return block % Config::kStages; }

  FMHA_DEVICE void wait_and_start(bool values) {
    cp_async_wait<kAhead - 1>();
    __syncthreads();
    start(values);
  }

  FMHA_DEVICE void start(bool values) {
    if (block_ >= 0 && values) {
      cp_async_rows(shared_.values[stage_of(block_)], shared_.value_source, rows_);
    } else if (block_ >= 0) {
      rows_.find(block_);
      cp_async_rows(shared_.keys[stage_of(block_)], shared_.key_source, rows_);
    }
    cp_async_commit();
    if (values || Config::kIsMla) --block_;
  }

  SharedStorage<Config>& shared_;
  KeyRows<Config> rows_;
  int block_;  // The next to load.
};

}  // namespace fmha::sm80_forward
