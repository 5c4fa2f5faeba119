// Exposes cc/core/ to pytest, which checks it against brute force.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "core/dispatch/sm90_backward_choice.h"
#include "core/fragment_layout.h"
#include "core/problem/score_ops.h"
#include "ffi/scratch.h"
#include "on_cpu.h"

namespace fmha::testing {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

ForwardProblem make_problem(int batch, int queries, int keys, int query_heads, int key_heads,
                            int head_size, int value_size, std::optional<int64_t> left,
                            std::optional<int64_t> right, int position,
                            std::optional<int> query_length, std::optional<int> key_length) {
  ForwardProblem problem{};
  problem.batch = batch, problem.queries = queries, problem.keys = keys;
  problem.query_heads = query_heads, problem.key_heads = key_heads;
  problem.group_heads = query_heads / key_heads;
  problem.head_size = head_size, problem.value_size = value_size;
  problem.window = {left.value_or(Window::kUnbounded), right.value_or(Window::kUnbounded)};
  problem.first_query_positions.constant = position;
  problem.query_lengths.constant = query_length.value_or(queries);
  problem.key_lengths.constant = key_length.value_or(keys);
  return problem;
}

template <int kWgTiles>
nb::list forward_tiles(const ForwardProblem& problem, int block_n, int num_sms) {
  const DenseTileScheduler scheduler = make_dense_scheduler(problem, kWgTiles, num_sms);
  nb::list tiles;
  for (int index = 0; index < scheduler.order.tile_count(); ++index) {
    const auto tile = ForwardTile<kWgTiles>::at(index, problem, scheduler, block_n);
    nb::list wg_tiles;
    for (int wg_tile = 0; wg_tile < kWgTiles; ++wg_tile) {
      std::vector<std::pair<int, int64_t>> rows;
      for (int row = 0; row < kWgTileRows; ++row) {
        const TileRow offset = scheduler.row_in_tile(wg_tile, row, problem.query_heads);
        rows.emplace_back(tile.place.first_token + offset.token,
                          tile.first_row_index + offset.index);
      }
      wg_tiles.append(nb::make_tuple(rows, tile.interior[wg_tile].begin, tile.interior[wg_tile].end,
                                     tile.last_block_keys[wg_tile]));
    }
    tiles.append(nb::make_tuple(tile.place.batch, tile.place.key_head, tile.blocks.first_key,
                                tile.blocks.count, tile.visibility.live_keys().end, wg_tiles));
  }
  return tiles;
}

// The listed batch elements and their KV splits, if they have these numbers of keys.
std::vector<std::pair<int, int>> plan(ForwardProblem problem, const std::vector<int>& lengths,
                                      int parts) {
  std::vector<int> scratch(
      scratch::forward_words(problem.batch, parts, problem.query_heads, problem.value_size));
  problem.key_lengths.values = lengths.data();
  problem.is_planned = true, problem.parts = parts, problem.scratch = scratch.data();
  const Sm90ForwardVariant& variant = choose_variant(problem);
  const auto scheduler =
      PlannedTileScheduler::of(problem, variant.wg_tiles, variant.block_n, kNumSms);
  emulate_plan(problem, scheduler, scratch.size());
  std::vector<std::pair<int, int>> listed;
  for (const PlanEntry* entry = scheduler.scratch.entries; entry->num_splits > 0; ++entry) {
    listed.emplace_back(entry->sequence, entry->num_splits);
  }
  return listed;
}

nb::list tiles_of(const BackwardProblem& problem, int block_m, int block_n, int num_sms) {
  const auto scheduler = BackwardTileScheduler::of(problem, block_m, block_n, num_sms);
  nb::list tiles;
  for (int index = 0;; ++index) {
    BackwardTile tile;
    tile.init(index, problem, scheduler, block_m, block_n);
    if (!tile.exists()) return tiles;
    nb::list blocks;
    for (int block = tile.blocks.begin; block < tile.blocks.end; ++block) {
      blocks.append(nb::make_tuple(block, tile.interior.contains(block),
                                   tile.ticket_at(block, block_m, block_n)));
    }
    tiles.append(
        nb::make_tuple(tile.batch, tile.key_head, tile.first_head, tile.first_key, blocks));
  }
}

nb::list backward_tiles(const ForwardProblem& forward, int head_splits, int token_splits,
                        int block_m, int block_n) {
  BackwardProblem problem{forward};
  problem.splits = {head_splits, token_splits};
  return tiles_of(problem, block_m, block_n, kNumSms);
}

nb::dict backward_plan(ForwardProblem forward, int num_sms, int max_partials, int64_t words) {
  forward.out_type = DataType::kBfloat16;
  BackwardProblem problem{forward};
  problem.max_partials = max_partials, problem.partials_words = words;
  problem.scratch = BackwardScratch::of(forward, nullptr);
  const Sm90BackwardVariant& variant = choose_backward_variant(forward);
  const int main_sms = plan_sm90_backward(problem, variant, num_sms);
  const Splits splits = problem.splits;
  const PassOverlap overlap = problem.overlap;
  nb::dict plan;
  plan["main_sms"] = main_sms, plan["heads"] = splits.heads, plan["tokens"] = splits.tokens;
  plan["last_wave_parts"] = splits.last_wave.parts, plan["are_summed"] = splits.are_summed;
  plan["words"] = (splits.parts() > 1) * DkvPartials{problem}.rows() *
                      (forward.head_size + forward.value_size) +
                  splits.are_summed * DkvPartials{problem}.semaphore_count();
  plan["overlaps"] = overlap.exists();
  if (overlap.exists()) {
    plan["range_heads"] = overlap.range_heads.value(), plan["whole_ranges"] = overlap.whole_ranges;
    plan["range_tiles"] = overlap.range_arrivals / Sm90BackwardVariant::kWriters;
  }
  plan["tiles"] = nb::cpp_function(
      [=, &variant] { return tiles_of(problem, variant.block_m, variant.block_n(), main_sms); });
  return plan;
}

}  // namespace

void bind_core(nb::module_& module) {
  module.def("divide", [](int dividend, int divisor) {
    const Divmod division = FastDivmod(divisor).divmod(dividend);
    return std::pair(division.quotient, division.remainder);
  });
  module.def("column_of_slot", column_of_slot);
  module.def("slot_bits", [](int begin, int end, int quad_lane, int first_slot) {
    return slot_bits({begin, end}, quad_lane, first_slot);
  });

  nb::class_<ForwardProblem>(module, "Problem")
      .def(nb::new_(&make_problem), "batch"_a, "queries"_a, "keys"_a, "query_heads"_a,
           "key_heads"_a, "head_size"_a, "value_size"_a, "left"_a = nb::none(),
           "right"_a = nb::none(), "position"_a = 0, "query_length"_a = nb::none(),
           "key_length"_a = nb::none())
      .def("forward_variant",
           [](const ForwardProblem& problem) { return choose_variant(problem).name; })
      .def("planned_variant",
           [](ForwardProblem problem) {
             problem.is_planned = true;
             return choose_variant(problem).name;
           })
      .def("with_rows",
           [](ForwardProblem problem, bool has_cap, bool has_bias, bool has_slopes,
              bool has_dropout, bool has_lists, bool has_function) {
             static const RowInfo row{};
             static const float number = 0;
             static const HeadSeed seed{};
             static ListedBlock listed{};
             static const ScoreFunction function{};
             ScoreOptions& options = problem.options;
             options.rows = &row, options.soft_cap = has_cap;
             options.bias = {has_bias ? &number : nullptr, false};
             options.slopes = has_slopes ? &number : nullptr;
             options.dropout.seeds = has_dropout ? &seed : nullptr;
             options.lists.entries = has_lists ? &listed : nullptr;
             options.function = has_function ? &function : nullptr;
             return problem;
           })
      .def("plan", plan)
      .def("backward_variant",
           [](const ForwardProblem& problem) { return choose_backward_variant(problem).name; })
      .def("backward_tiles", backward_tiles)
      .def("backward_plan", backward_plan, "num_sms"_a, "max_partials"_a = 1, "words"_a = 0)
      .def("backward_splits",
           [](const ForwardProblem& forward, int max_partials) {
             BackwardProblem problem{forward};
             problem.max_partials = max_partials;
             problem.partials_words =
                 (max_partials > 1) * max_partials * DkvPartials{problem}.sums_words();
             const Sm90BackwardVariant& variant = choose_backward_variant(forward);
             const Splits splits =
                 choose_splits(problem, variant.block_m, variant.block_n(), kNumSms);
             return std::pair(splits.heads, splits.tokens);
           })
      .def("forward_tiles", [](const ForwardProblem& problem, int wg_tiles, int block_n,
                               int num_sms) {
        return (wg_tiles == 2 ? forward_tiles<2> : forward_tiles<3>)(problem, block_n, num_sms);
      });

  nb::module_ sizes = module.def_submodule("scratch");
  sizes.def("forward_words", scratch::forward_words);
  sizes.def("fixed_split_parts", scratch::fixed_split_parts);
  sizes.def("decode_words", scratch::decode_words);
  sizes.def("dq_accum_words", scratch::dq_accum_words);
  sizes.def("block_bounds_words", scratch::block_bounds_words);
  sizes.def("block_lists_shape", scratch::block_lists_shape);
  sizes.def("float16_words", scratch::float16_words);
  sizes.def("row_ranges_words", scratch::row_ranges_words);
  sizes.def("dkv_partials_words", scratch::dkv_partials_words);
  sizes.def("resolved_list_words", scratch::resolved_list_words);
  sizes.def("list_partial_words", scratch::list_partial_words);
  sizes.def("dkv_accum_row_words", scratch::dkv_accum_row_words);
  sizes.attr("O_ACCUM_SLOT_WORDS") = scratch::kOAccumSlotWords;
  sizes.attr("MAX_KEYS_WITHOUT_O_ACCUM") = ForwardProblem::kMaxKeysWithoutOAccum;

  module.def("stats_index", stats_index);
  module.def(
      "backward_variants",
      [](bool plain) {
        nb::dict variants;
        for (const Variant* each : sm90_backward_variants::kAll) {
          const auto* variant = static_cast<const Sm90BackwardVariant*>(each);
          if (variant->always_has(kRowTable) == plain) continue;
          variants[variant->name] = nb::make_tuple(variant->head_size, variant->value_size,
                                                   variant->block_m, variant->block_n());
        }
        return variants;
      },
      "plain"_a = true);
  module.def(
      "forward_variants",
      [](bool planned, bool plain) {
        nb::dict variants;
        for (const Variant* each : sm90_forward_variants::kAll) {
          const auto* variant = static_cast<const Sm90ForwardVariant*>(each);
          if (variant->always_has(k8BitKv | kMla) || variant->always_has(kPlan) != planned ||
              variant->always_has(kRowTable) == plain)
            continue;
          variants[variant->name] = nb::make_tuple(variant->head_size, variant->value_size,
                                                   variant->wg_tiles, variant->block_n);
        }
        return variants;
      },
      "planned"_a = false, "plain"_a = true);
}

}  // namespace fmha::testing
