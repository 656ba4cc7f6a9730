// The one device, and its answers to questions about itself.
#include <cstdlib>
#include <cstring>

#include "runtime.h"

namespace vgpu {

constexpr int MOST_THREADS = 1024;

static long setting(const char *name, long usual) {
  const char *value = getenv(name);
  return value && *value ? atol(value) : usual;
}

static Card chosen_card() {
  size_t memory = setting("VGPU_MIB", 16384) << 20;
  switch (setting("VGPU_ARCH", 90)) {
    case 80: return {80, 108, 163 << 10, memory};   // A100
    case 86: return {86, 84, 99 << 10, memory};     // A40
    case 89: return {89, 128, 99 << 10, memory};    // RTX 4090
    case 120: return {120, 170, 99 << 10, memory};  // RTX 5090
    default: return {90, 132, 227 << 10, memory};   // H100
  }
}

// Chosen as the process starts, so that a variable which it sets for a child changes nothing here.
static const Card CARD = chosen_card();

const Card &card() { return CARD; }

extern "C" {

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
  *properties = {};
  strcpy(properties->name, "Virtual GPU");
  properties->major = CARD.capability / 10;
  properties->minor = CARD.capability % 10;
  properties->totalGlobalMem = CARD.memory;
  properties->multiProcessorCount = CARD.multiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = MOST_THREADS;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = CARD.shared_per_block;
  properties->sharedMemPerMultiprocessor = CARD.shared_per_block;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  for (int axis : {0, 1, 2}) {
    properties->maxGridSize[axis] = axis == 0 ? 0x7FFFFFFF : 65535;
    properties->maxThreadsDim[axis] = axis == 2 ? 64 : MOST_THREADS;
  }
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *, int *active) {
  *active = 1;
  return CUDA_SUCCESS;
}

// Triton asks this. The other attributes that it reads, such as clock rates, are 0.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = CARD.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      *value = CARD.shared_per_block;
      break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

// Libraries with a CUDA runtime of their own, such as cuBLAS, then find no device.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

}  // extern "C"
}  // namespace vgpu
