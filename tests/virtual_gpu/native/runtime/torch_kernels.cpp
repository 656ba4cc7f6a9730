// torch's own kernels, which are machine code and cannot run here. Their launches are only counted,
// and torch_operations.py then queues the same operation on the CPU.
#include <dlfcn.h>

#include "runtime.h"

namespace vgpu {

static thread_local int torch_launches;

static cudaError_t count_launch() {
  torch_launches++;
  return cudaSuccess;
}

extern "C" {

// By this thread.
int vgpu_torch_launches() { return torch_launches; }

// Queues a call of `run(ticket)`, which returns 0 if it succeeded.
cudaError_t vgpu_enqueue(cudaStream_t stream, int (*run)(long), long ticket) {
  cudaError_t result = submit(stream, [=] {
    settle_memory();
    if (run(ticket)) report_fault("a torch operation failed");
  });
  // The caller raises this, so torch must not find it again.
  if (result) cudaGetLastError();
  return result;
}

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) {
  return count_launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *, void **) {
  return count_launch();
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream, void **, void **) {
  return CUresult(count_launch());
}

// nvcc turns kernel<<<...>>>(...) into calls of these.
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
int __cudaLaunchKernel() { return count_launch(); }

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return 0;
}

// Each of torch's many thousand kernels announces itself as its library loads.
void __cudaRegisterFunction() {}

// What torch asks in order to size its launches. Any plausible answer will do.

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
  *value = 1024;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->ptxVersion = card().capability;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const void *, int, size_t) {
  *count = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(count, kernel, threads, shared);
}

// How torch finds the driver's functions.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace vgpu
