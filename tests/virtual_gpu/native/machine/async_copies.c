/* cp.async: each warp holds the bytes of its copies until it waits for them. */
#include "async_copies.h"

#include <string.h>

/* Nearly every copy is of 16 bytes, and a constant size needs no call. */
INLINE void move_bytes(void *target, const void *source, u32 size) {
  if (size == 16) {
    memcpy(target, source, 16);
  } else {
    memcpy(target, source, size);
  }
}

void start_copies(Warp *warp, const s32 *operands, u32 lanes, int wanted_at) {
  static const u64 SPOILT[2] = {~0ul, ~0ul};
  EACH_ACTIVE_LANE {
    if (warp->end_copy - warp->first_copy == MOST_COPIES) fault("too many copies in flight");
    u32 size = OPERAND(4)[lane];
    u32 wanted = OPERAND(wanted_at)[lane];
    if (wanted > size) fault("a copy of %u bytes reads %u", size, wanted);
    Copy *copy = &warp->copies[warp->end_copy++ % MOST_COPIES];
    *copy = (Copy){shared_at(ADDRESS(0), size), size, warp->committed_groups};
    move_bytes(copy->target, SPOILT, size);
    if (wanted) move_bytes(copy->bytes, global_for_read(warp, ADDRESS(2), wanted, size), wanted);
  }
}

void commit_copies(Warp *warp) { warp->committed_groups++; }

void await_copies(Warp *warp, u32 spared) {
  for (; warp->first_copy != warp->end_copy; warp->first_copy++) {
    const Copy *copy = &warp->copies[warp->first_copy % MOST_COPIES];
    if (copy->group + spared >= warp->committed_groups) return;
    move_bytes(copy->target, copy->bytes, copy->size);
  }
}
