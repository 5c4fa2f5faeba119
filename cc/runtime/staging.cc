// Stages misaligned or overlapping buffers in copies, also under CUDA graph capture.
#include "runtime/staging.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "runtime/device.h"

namespace fmha {
namespace {

// A graph gives up its memory in a callback that may not call CUDA, so the next capture frees it.
std::mutex unused_mutex;
std::vector<void*> unused_memory;

void mark_as_unused(void* memory) {
  const std::lock_guard lock(unused_mutex);
  unused_memory.push_back(memory);
}

// XLA nests the graph that it captures in another, which rules out nodes that allocate.
Status allocate_for_graph(cudaGraph_t graph, size_t bytes, void** memory) {
  std::unique_lock lock(unused_mutex);
  const std::vector<void*> unused = std::exchange(unused_memory, {});
  lock.unlock();

  // On a stream of its own, since cudaFree would wait for the whole GPU, and so for any collective.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  for (void* each : unused) cudaFreeAsync(each, cudaStreamPerThread);
  cudaError_t error = cudaMallocAsync(memory, bytes, cudaStreamPerThread);
  if (error == cudaSuccess) error = cudaStreamSynchronize(cudaStreamPerThread);
  cudaThreadExchangeStreamCaptureMode(&mode);
  FMHA_RETURN_IF_FAILED(check_cuda(error, "allocate an aligned copy of a slice"));

  cudaUserObject_t owner;
  FMHA_RETURN_IF_FAILED(check_cuda(
      cudaUserObjectCreate(&owner, *memory, mark_as_unused, 1, cudaUserObjectNoDestructorSync),
      "give memory to a graph"));
  return check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
                    "give memory to a graph");
}

Status copy(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  return check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream),
                    "copy a slice");
}

size_t room_for(const Region& region) { return ceil_div<size_t>(region.bytes, 256) * 256; }

}  // namespace

Status Staging::begin(std::vector<Region>* operands, std::vector<Region>* results, int in_place) {
  std::vector<Region*> staged;
  for (Region& operand : *operands) {
    if (!operand.is_aligned()) staged.push_back(&operand);
  }
  const size_t staged_operands = staged.size();
  for (Region& result : *results) {
    const bool allows_in_place = &results->back() - &result < in_place;
    const auto clashes = [&](const Region& operand) {
      return result.overlaps(operand) && !(allows_in_place && result == operand);
    };
    if (!result.is_aligned() || std::any_of(operands->begin(), operands->end(), clashes))
      staged.push_back(&result);
  }
  size_t bytes = 0;
  for (const Region* region : staged) bytes += room_for(*region);
  if (bytes == 0) return {};

  char* memory = nullptr;
  FMHA_RETURN_IF_FAILED(allocate(bytes, &memory));
  for (size_t index = 0; index < staged.size(); ++index) {
    Region& region = *staged[index];
    if (index < staged_operands) {
      FMHA_RETURN_IF_FAILED(copy(memory, region.data, region.bytes, stream_));
    } else {
      staged_results_.emplace_back(region, memory);
    }
    region.data = memory;
    memory += room_for(region);
  }
  return {};
}

Status Staging::end() {
  for (const auto& [result, source] : staged_results_)
    FMHA_RETURN_IF_FAILED(copy(result.data, source, result.bytes, stream_));
  return {};
}

Staging::~Staging() {
  if (to_free_) cudaFreeAsync(to_free_, stream_);
}

Status Staging::allocate(size_t bytes, char** memory) {
  cudaStreamCaptureStatus capture;
  cudaGraph_t graph;
  FMHA_RETURN_IF_FAILED(
      check_cuda(cudaStreamGetCaptureInfo(stream_, &capture, nullptr, &graph), "query the stream"));
  if (capture != cudaStreamCaptureStatusNone)
    return allocate_for_graph(graph, bytes, reinterpret_cast<void**>(memory));
  FMHA_RETURN_IF_FAILED(check_cuda(cudaMallocAsync(&to_free_, bytes, stream_),
                                   "allocate an aligned copy of a slice"));
  *memory = static_cast<char*>(to_free_);
  return {};
}

}  // namespace fmha
