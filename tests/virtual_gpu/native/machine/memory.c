/* Global and shared memory, with a check on each access. A global address is a host address. */
#include "memory.h"

#include <stdlib.h>
#include <string.h>

#include "races.h"

/* The address of Triton's `global_smem`. It is not 0, so that a null address is caught. */
enum { SHARED_BASE = 1024, MOST_SHARED = 227 * 1024 };

typedef struct {
  Extent extent;
  int watched; /* For races. A tensor that the kernel cannot write has none. */
  int written;
  History history;
} Tensor;

static const Launch *open_launch;
static Counts *traffic;
static Tensor *tensors, *last_used;
static int tensor_count;

/* The tensors that the kernel before this one wrote. */
static Extent *unsettled;
static int unsettled_count;

static u8 shared[MOST_SHARED] __attribute__((aligned(1024)));
static u32 shared_size;
static int shared_used;

static int holds(Extent extent, u64 address, u32 size) {
  return extent.start <= address && address < extent.end && size <= extent.end - address;
}

static int may_be_written(Extent extent) {
  const Kernel *kernel = open_launch->kernel;
  for (int each = 0; each < kernel->parameter_count; each++) {
    if (!kernel->parameters[each].written_through) continue;
    if (holds(extent, open_launch->arguments[each], 1)) return 1;
  }
  return 0;
}

void open_memory(const Launch *launch) {
  static Tensor nothing;
  open_launch = launch;
  traffic = &launch->kernel->counts;
  shared_size = launch->shared_size;
  shared_used = 1;
  last_used = &nothing;
  tensor_count = launch->extent_count;
  tensors = calloc(tensor_count, sizeof *tensors);
  for (int each = 0; each < tensor_count; each++) {
    Extent extent = launch->extents[each];
    tensors[each].extent = extent;
    tensors[each].watched = may_be_written(extent);
    tensors[each].history.size = extent.end - extent.start;
  }
}

void close_memory(void) {
  unsettled = realloc(unsettled, tensor_count * sizeof *unsettled);
  unsettled_count = 0;
  for (Tensor *tensor = tensors; tensor < tensors + tensor_count; tensor++) {
    if (tensor->written) unsettled[unsettled_count++] = tensor->extent;
    forget(&tensor->history);
  }
  free(tensors);
}

void settle_memory(void) { unsettled_count = 0; }

static __attribute__((noinline)) Tensor *find_tensor(u64 address, u32 size) {
  for (Tensor *tensor = tensors; tensor < tensors + tensor_count; tensor++)
    if (holds(tensor->extent, address, size)) return tensor;
  fault("%u bytes at %#lx are outside the storage of every argument", size, address);
}

/* On a card, the kernel before may still be running. */
COLD void check_early_access(u64 address, enum Access access) {
  if (access != READ) fault("a write before griddepcontrol.wait");
  for (int each = 0; each < unsettled_count; each++)
    if (holds(unsettled[each], address, 1))
      fault("a read, before griddepcontrol.wait, of a tensor that the kernel before wrote");
}

/* Checks all but races, counts the bytes, and returns the tensor that has them. */
INLINE Tensor *admit(Warp *warp, u64 address, u32 size, u32 alignment, enum Access access) {
  if (address & (alignment - 1)) fault("%#lx is not aligned to %u bytes", address, alignment);
  if (!holds(last_used->extent, address, size)) last_used = find_tensor(address, size);
  if (open_launch->starts_early && !warp->inputs_awaited) check_early_access(address, access);
  if (access == READ) {
    traffic->read += size;
  } else {
    traffic->written += size;
    last_used->written = last_used->watched = 1;
  }
  return last_used;
}

/* Calls `function` with the commonest sizes as constants, which makes its loops a few vector
   instructions. FLATTEN inlines races.c for it. */
#define FLATTEN __attribute__((flatten))
#define WITH_SIZE(size, function, ...)       \
  ((size) == 16  ? function(16, __VA_ARGS__) \
   : (size) == 4 ? function(4, __VA_ARGS__)  \
   : (size) == 2 ? function(2, __VA_ARGS__)  \
                 : function(size, __VA_ARGS__))

INLINE void record_read(u32 size, Tensor *tensor, Warp *warp, u64 address) {
  record_access(&tensor->history, warp, address - tensor->extent.start, size, READ);
}

INLINE void checked_write(u32 size, Tensor *tensor, Warp *warp, u64 address, const void *values) {
  u64 offset = address - tensor->extent.start;
  if (memcmp((void *)address, values, size)) {
    record_access(&tensor->history, warp, offset, size, WRITE);
    memcpy((void *)address, values, size);
  } else {
    record_rewrite(&tensor->history, warp, offset, size);
  }
}

FLATTEN const void *global_for_read(Warp *warp, u64 address, u32 size, u32 alignment) {
  Tensor *tensor = admit(warp, address, size, alignment, READ);
  if (tensor->watched) WITH_SIZE(size, record_read, tensor, warp, address);
  return (void *)address;
}

void *global_for_atomic(Warp *warp, u64 address, u32 size) {
  Tensor *tensor = admit(warp, address, size, size, ATOMIC);
  record_access(&tensor->history, warp, address - tensor->extent.start, size, ATOMIC);
  return (void *)address;
}

FLATTEN void write_global(Warp *warp, u64 address, const void *values, u32 size) {
  Tensor *tensor = admit(warp, address, size, size, WRITE);
  WITH_SIZE(size, checked_write, tensor, warp, address, values);
}

void spoil_shared_memory(void) {
  if (shared_used) memset(shared, 0xFF, shared_size);
  shared_used = 0;
}

void *shared_at(u32 address, u32 size) {
  u32 offset = address - SHARED_BASE;
  if (offset & (size - 1)) fault("shared memory at %d is not aligned to %u bytes", offset, size);
  if ((u64)offset + size > shared_size)
    fault("%u bytes at %d are outside the %u of shared memory", size, offset, shared_size);
  shared_used = 1;
  return shared + offset;
}
