// Device memory and pinned memory. Both are mappings in this process.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>

#include "runtime.h"

namespace vgpu {

struct Block {
  size_t size;
  cudaMemoryType type;
};

// Never destroyed, since torch frees memory while the process exits.
static auto &blocks = *new std::map<const char *, Block>;
static size_t device_bytes;

constexpr size_t RUBBISH_BYTES = 8 << 20;

// A file of a word that is NaN in every 16- and 32-bit float format, and huge as an integer.
static int rubbish_file() {
  int file = memfd_create("rubbish", MFD_CLOEXEC);
  std::vector<uint32_t> words(RUBBISH_BYTES / 4, 0x7FFF7FFF);
  return write(file, words.data(), RUBBISH_BYTES) == RUBBISH_BYTES ? file : -1;
}

// Fresh memory is private views of that file, so it costs nothing until it is written.
static char *map_rubbish(size_t size) {
  static const int rubbish = rubbish_file();
  int flags = MAP_PRIVATE | MAP_NORESERVE;
  auto start = (char *)mmap(nullptr, size, PROT_NONE, flags | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  for (size_t offset = 0; offset < size; offset += RUBBISH_BYTES) {
    size_t length = std::min(RUBBISH_BYTES, size - offset);
    int access = PROT_READ | PROT_WRITE;
    void *view = mmap(start + offset, length, access, flags | MAP_FIXED, rubbish, 0);
    if (view == MAP_FAILED) {
      munmap(start, size);
      return nullptr;
    }
  }
  return start;
}

static cudaError_t allocate(void **pointer, size_t size, cudaMemoryType type) {
  RETURN_IF_FAILED(check_unsafe_call());
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  Lock lock(tables);
  bool on_device = type == cudaMemoryTypeDevice;
  if (on_device && size > card().memory - device_bytes) return fail(cudaErrorMemoryAllocation);
  char *start = map_rubbish(size);
  if (!start) return fail(cudaErrorMemoryAllocation);
  blocks[start] = {size, type};
  if (on_device) device_bytes += size;
  *pointer = start;
  return cudaSuccess;
}

// As on a card, this waits for the device first.
static cudaError_t release(void *pointer) {
  RETURN_IF_FAILED(check_unsafe_call());
  if (!pointer) return cudaSuccess;
  drain_every_stream();
  Lock lock(tables);
  auto entry = blocks.extract((char *)pointer);
  if (!entry) return fail(cudaErrorInvalidValue);
  Block block = entry.mapped();
  if (block.type == cudaMemoryTypeDevice) device_bytes -= block.size;
  munmap(pointer, block.size);
  return cudaSuccess;
}

cudaMemoryType memory_type(const void *pointer) {
  Lock lock(tables);
  auto after = blocks.upper_bound((const char *)pointer);
  if (after == blocks.begin()) return cudaMemoryTypeUnregistered;
  auto [start, block] = *std::prev(after);
  return pointer < start + block.size ? block.type : cudaMemoryTypeUnregistered;
}

extern "C" {

cudaError_t cudaMalloc(void **pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void *pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  Lock lock(tables);
  *total = card().memory;
  *free = card().memory - device_bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = {};
  attributes->type = memory_type(pointer);
  return cudaSuccess;
}

// Triton asks for each argument's device pointer, and so refuses a tensor in pageable memory.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr pointer) {
  if (memory_type((void *)pointer) == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace vgpu
