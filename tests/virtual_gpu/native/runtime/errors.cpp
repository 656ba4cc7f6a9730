// Errors: those that a call returns, and faults on the device, which a later wait returns.
#include <cstdio>
#include <utility>

#include "runtime.h"

namespace vgpu {

static thread_local cudaError_t last_error = cudaSuccess;
static std::atomic<bool> faulted;

cudaError_t fail(cudaError_t error) { return last_error = error; }

void report_fault(const char *problem) {
  if (!faulted.exchange(true)) fprintf(stderr, "virtual GPU: %s\n", problem);
}

bool has_fault() { return faulted; }

// Unlike a card's, a fault fails one wait only, so that later tests can run.
cudaError_t result_of_wait() {
  return faulted.exchange(false) ? fail(cudaErrorLaunchFailure) : cudaSuccess;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

// Callers tell errors apart by these words, so they are CUDA's own.
const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidKernelImage: return "device kernel image is invalid";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default: return "a call that the virtual GPU lacks";
  }
}

// The driver numbers its errors as the runtime does.
CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace vgpu
