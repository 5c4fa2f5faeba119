// Reads the buffers and attributes of one XLA custom call.
//
// Exported programs reach the handlers without passing Python's checks, so everything that a kernel
// relies on is checked here again.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "core/data_type.h"
#include "core/problem/score_ops.h"
#include "core/region.h"
#include "core/status.h"
#include "xla/ffi/api/ffi.h"

namespace fmha {

using Shape = std::vector<int64_t>;

// `shape` followed by `more`.
Shape joined(Shape shape, const Shape& more);

int64_t element_count(const Shape& shape);

struct Buffer {
  std::string_view name;
  void* data = nullptr;
  xla::ffi::DataType type = xla::ffi::DataType::INVALID;
  Shape shape;

  // The size of an axis counted from the end, as in Python: -1 is the last. 0 if there is none.
  int64_t size(int axis) const;
  // All but the last `count` axes.
  Shape leading_axes(int count) const;
};

// Operands and results are taken in order. After the first fault the methods go on with harmless
// values, so a decoder can read straight through and call `finish` once.
class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  // Where the buffers lie. They may be moved before any is taken.
  std::vector<Region> operand_regions, result_regions;

  // What a problem points to, if the call has one.
  std::unique_ptr<ScoreFunction> score_function;

  // For XLA's prepare stage, where buffers have shapes but no addresses yet.
  void assume_addresses();

  Buffer next_operand(std::string_view name);
  Buffer next_result(std::string_view name);

  template <class T>
  T attribute(std::string_view name) {
    const auto value = attributes_.get<T>(name);
    require(value.has_value(), "the attribute ", name, " is missing or has the wrong type");
    return value.has_value() ? *value : T{};
  }

  // For an attribute that saved programs may lack. `absent` is what the target meant without it.
  template <class T>
  T attribute_or(std::string_view name, T absent) {
    return attributes_.contains(name) ? attribute<T>(name) : absent;
  }

  template <class... Parts>
  void require(bool condition, const Parts&... complaint) {
    if (!condition && status_.ok()) status_ = invalid_argument(complaint...);
  }

  void require_layout(const Buffer& buffer, xla::ffi::DataType type, const Shape& shape);
  // Scratch that has the axes `split`, and at least `words` of `type` for each of their elements.
  // Returns how many it has.
  int64_t require_scratch(const Buffer& buffer, xla::ffi::DataType type, const Shape& split,
                          int64_t words);
  // For buffers that are read or written 16 bytes at a time.
  void require_alignment(const Buffer& buffer);
  DataType floating_type_of(const Buffer& buffer);

  bool ok() const { return status_.ok(); }
  // The first fault. Operands or results left unread are one.
  Status finish();

 private:
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary attributes_;
  size_t operands_taken_ = 0, results_taken_ = 0;
  Status status_;
};

// The 16-bit type of the kernels that a call of any target gets: its first operand's, or if that
// has 8 bits its first result's, and by default bfloat16. For float32 it is float16. It does not
// need the buffers' addresses.
DataType kernel_type(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results);

xla::ffi::Error to_ffi_error(const Status& status);

}  // namespace fmha
