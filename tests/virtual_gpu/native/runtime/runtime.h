// CUDA's runtime and driver, over host memory. These files define the functions that torch and
// Triton call; this one declares what they share. Python calls those that are named vgpu_*.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

extern "C" {
#include "../machine/machine.h"
}

namespace vgpu {

// Guards the runtime's tables and queues. Nobody holds it while work runs.
inline std::recursive_mutex tables;
using Lock = std::lock_guard<std::recursive_mutex>;

// device.cpp

struct Card {
  int capability;  // As 90.
  int multiprocessors;
  int shared_per_block;
  size_t memory;
};
const Card &card();

// errors.cpp

// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);
// Prints a fault on the device, which the next wait then fails with.
void report_fault(const char *problem);
bool has_fault();
cudaError_t result_of_wait();

#define RETURN_IF_FAILED(call) \
  if (cudaError_t error = (call)) return error

// allocation.cpp

cudaMemoryType memory_type(const void *pointer);

// streams.cpp

using Work = std::function<void()>;
struct Capture;

struct Stream {
  std::deque<Work> queue;
  std::atomic<long> queued = 0, done = 0;
  std::recursive_mutex running;  // Held by the thread that runs its work.
  Capture *capture = nullptr;
};
Stream *stream_of(cudaStream_t handle);
// Queues work, or records it if the stream is being captured.
cudaError_t submit(cudaStream_t handle, Work work);
void drain_every_stream();

// graphs.cpp

cudaError_t record(Capture *capture, Work work);
bool thread_is_capturing();
// Each of these breaks the captures that forbid the call, and fails if there are any.
cudaError_t check_unsafe_call();
cudaError_t check_wait_for(Stream *stream);
cudaError_t check_wait_for_device();

}  // namespace vgpu
