/* Finds races on global memory, whichever of the two accesses happens to run first.

   Two accesses to a byte race if nothing orders them, unless both are reads or both are atomics.
   Nothing orders two programs, nor two warps within an interval: the time between two barriers. */
#pragma once
#include "warp.h"

enum Access { READ, WRITE, ATOMIC, ACCESS_KINDS };

/* An interval and a warp, as interval * MOST_WARPS + warp. Intervals count on from grid to grid. */
typedef u32 Stamp;

/* Who has touched each byte of one tensor in this grid, by kind of access. */
typedef struct {
  u64 size;
  Stamp *stamps[ACCESS_KINDS]; /* Each is NULL until the first such access. */
} History;

void begin_grid(void);
void begin_program(void);
void begin_interval(void);

/* Faults if the access races with an earlier one. */
void record_access(History *history, const Warp *warp, u64 offset, u32 size, enum Access access);
/* A store of what is already there. It disturbs nobody, but a later change races with it. */
void record_rewrite(History *history, const Warp *warp, u64 offset, u32 size);
void forget(History *history);
