// The order in which a persistent kernel starts its tiles: longest first (LPT), within L2-sized
// sections of heads.
#pragma once

#include <cmath>

#include "core/integers.h"

namespace fmha {

// Tiles form columns, one for each head, whose tiles read the same data and are ranked longest
// first. Columns are taken in sections whose data fit in L2 together, and a section rank by rank,
// so that short tiles fill the gaps at its end.
class TileOrder {
 public:
  struct Place {
    int column, rank;
  };

  TileOrder() = default;

  // The last section takes all columns that are left, and at least `last_columns`.
  TileOrder(int columns, int ranks, int64_t section_columns, int last_columns)
      : tile_count_(columns * ranks),
        width_(static_cast<int>(clamp<int64_t>(section_columns, 1, columns))),
        section_tiles_(width_.value() * ranks),
        last_section_(max(columns - last_columns, 0) / width_.value()),
        last_width_(columns - last_section_ * width_.value()) {}

  FMHA_HOST_DEVICE int tile_count() const { return tile_count_; }

  FMHA_HOST_DEVICE Place at(int index) const {
    const int section = min(section_tiles_.divmod(index).quotient, last_section_);
    const auto [rank, column] = (section == last_section_ ? last_width_ : width_)
                                    .divmod(index - section * section_tiles_.value());
    return {section * width_.value() + column, rank};
  }

  // The same, but the last section takes runs of `1 << run_shift` ranks from a column. These share
  // their data while it is in L2, however wide the section is.
  FMHA_HOST_DEVICE Place at(int index, int run_shift) const {
    const int first = last_section_ * section_tiles_.value(), in_section = index - first;
    const auto [run, column] = last_width_.divmod(max(in_section, 0) >> run_shift);
    const int run_end = (run + 1) << run_shift;
    if (in_section < 0 || run_end * last_width_.value() > tile_count_ - first) return at(index);
    return {last_section_ * width_.value() + column,
            run << run_shift | (in_section & ((1 << run_shift) - 1))};
  }

 private:
  int tile_count_ = 0;
  FastDivmod width_, section_tiles_;
  int last_section_ = 0;
  FastDivmod last_width_;
};

// With unequal tiles the last section must fill the GPU some times over, or its longest tiles would
// end long after all others.
FMHA_HOST_DEVICE int columns_for_waves(int waves, int ranks, int num_sms) {
  return ceil_div(waves * num_sms, ranks);
}

// About when the last tile ends, if the longest start first.
inline double estimate_makespan(double tiles, double mean, double longest, int num_sms) {
  const double waves = tiles / num_sms;
  // The more that tiles differ, the better the short ones fill the last wave.
  const double gap = max(mean - 1.5 * (longest - mean), 0.);
  return max(longest, waves * mean + (std::ceil(waves) - waves) * gap);
}

}  // namespace fmha
