// Checked access to an XLA custom call's buffers.
#include "ffi/call.h"

#include <algorithm>
#include <string>

namespace fmha {
namespace {

namespace ffi = xla::ffi;

Buffer describe(std::string_view name, const ffi::AnyBuffer& buffer, const Region& region) {
  return {name, region.data, buffer.element_type(),
          Shape(buffer.dimensions().begin(), buffer.dimensions().end())};
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

}  // namespace

Shape joined(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

int64_t Buffer::size(int axis) const {
  return -axis <= static_cast<int>(shape.size()) ? shape.end()[axis] : 0;
}

Shape Buffer::leading_axes(int count) const {
  return count <= static_cast<int>(shape.size()) ? Shape(shape.begin(), shape.end() - count)
                                                 : Shape();
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : operand_regions(operands.size()),
      result_regions(results.size()),
      operands_(operands),
      results_(results),
      attributes_(attributes) {
  for (size_t index = 0; index < operands.size(); ++index) {
    if (const auto buffer = operands.get<ffi::AnyBuffer>(index); buffer.has_value())
      operand_regions[index] = {buffer->untyped_data(), buffer->size_bytes()};
  }
  for (size_t index = 0; index < results.size(); ++index) {
    if (auto buffer = results.get<ffi::AnyBuffer>(index); buffer.has_value())
      result_regions[index] = {(*buffer)->untyped_data(), (*buffer)->size_bytes()};
  }
}

void Call::assume_addresses() {
  alignas(16) static char placeholder;
  for (Region& region : operand_regions) region.data = &placeholder;
  for (Region& region : result_regions) region.data = &placeholder;
}

Buffer Call::next_operand(std::string_view name) {
  const auto buffer = operands_.get<ffi::AnyBuffer>(operands_taken_++);
  require(buffer.has_value(), "the operand ", name, " is missing");
  return buffer.has_value() ? describe(name, *buffer, operand_regions[operands_taken_ - 1])
                            : Buffer{};
}

Buffer Call::next_result(std::string_view name) {
  auto buffer = results_.get<ffi::AnyBuffer>(results_taken_++);
  require(buffer.has_value(), "the result ", name, " is missing");
  return buffer.has_value() ? describe(name, **buffer, result_regions[results_taken_ - 1])
                            : Buffer{};
}

void Call::require_layout(const Buffer& buffer, ffi::DataType type, const Shape& shape) {
  require(buffer.type == type, buffer.name, " has type ", buffer.type, ", but must have ", type);
  if (buffer.shape != shape) {
    require(false, buffer.name, " has shape ", to_string(buffer.shape), ", but must have ",
            to_string(shape));
  }
}

int64_t Call::require_scratch(const Buffer& buffer, ffi::DataType type, const Shape& split,
                              int64_t words) {
  const Shape inner(buffer.shape.begin() + std::min(split.size(), buffer.shape.size()),
                    buffer.shape.end());
  require_layout(buffer, type, joined(split, inner));
  require_alignment(buffer);
  require(element_count(inner) >= words, buffer.name, " has shape ", to_string(buffer.shape),
          ", but needs at least ", words, " elements after ", to_string(split));
  return element_count(inner);
}

void Call::require_alignment(const Buffer& buffer) {
  require(reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0, buffer.name,
          " must start at a multiple of 16 bytes");
}

DataType Call::floating_type_of(const Buffer& buffer) {
  if (buffer.type == ffi::F16) return DataType::kFloat16;
  if (buffer.type == ffi::BF16) return DataType::kBfloat16;
  require(buffer.type == ffi::F32, buffer.name, " must be float16, bfloat16 or float32");
  return DataType::kFloat32;
}

Status Call::finish() {
  require(operands_taken_ == operands_.size() && results_taken_ == results_.size(),
          "the call has unknown operands or results; it may come from a newer jax_fmha");
  return status_;
}

DataType kernel_type(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const auto operand = operands.get<ffi::AnyBuffer>(0);
  auto result = results.get<ffi::AnyBuffer>(0);
  const bool is_half = (operand.has_value() && (operand->element_type() == ffi::F16 ||
                                                operand->element_type() == ffi::F32)) ||
                       (result.has_value() && (*result)->element_type() == ffi::F16);
  return is_half ? DataType::kFloat16 : DataType::kBfloat16;
}

ffi::Error to_ffi_error(const Status& status) {
  switch (status.code) {
    case Status::Code::kOk:
      return ffi::Error::Success();
    case Status::Code::kInvalidArgument:
      return ffi::Error::InvalidArgument(status.message);
    case Status::Code::kUnsupported:
      return ffi::Error(ffi::ErrorCode::kUnimplemented, status.message);
    default:
      return ffi::Error::Internal(status.message);
  }
}

}  // namespace fmha
