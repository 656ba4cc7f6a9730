/* What the handlers that instructions/ writes can call. */
#pragma once
#include <string.h>

#include "async_copies.h"
#include "formats.h"
#include "tensor_cores.h"
#include "warp.h"

/* Sets the first operand, in the active lanes. */
INLINE void set_result(Warp *warp, const s32 *operands, u32 lanes, const u64 results[LANES]) {
  if (lanes == ALL_LANES) {
    memcpy(OPERAND(0), results, LANES * sizeof(u64));
  } else {
    EACH_ACTIVE_LANE OPERAND(0)[lane] = results[lane];
  }
}

/* prmt: each nibble of `choices` picks one of the eight bytes, or that byte's sign. */
INLINE u32 permute_bytes(u32 low, u32 high, u32 choices) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int place = 0; place < 4; place++) {
    u32 choice = choices >> 4 * place;
    u8 byte = bytes >> 8 * (choice & 7);
    u8 sign = (s8)byte >> 7;
    result |= (u32)(choice & 8 ? sign : byte) << 8 * place;
  }
  return result;
}

/* lop3: any function of three bits, by its truth table. */
INLINE u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++) {
    u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    if (table >> row & 1) result |= matches;
  }
  return result;
}

/* bfi: `base`, with `length` bits from `start` on replaced by the low bits of `field`. */
INLINE u64 insert_bits(u64 field, u64 base, u8 start, u8 length) {
  if (start >= 64) return base;
  u64 mask = (length < 64 ? (1ul << length) - 1 : ~0ul) << start;
  return (base & ~mask) | (field << start & mask);
}

enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };

/* shfl: the lane that `lane` reads. `bounds` packs the mask of its segment and the limit in it. */
INLINE int shuffle_source(enum Shuffle mode, int lane, u32 selector, u32 bounds) {
  int step = selector & 31;
  int segment = bounds >> 8 & 31;
  int limit = (lane & segment) | (bounds & 31 & ~segment);
  if (mode == SHUFFLE_UP) return lane - step >= limit ? lane - step : lane;
  int source = mode == SHUFFLE_DOWN   ? lane + step
               : mode == SHUFFLE_BFLY ? lane ^ step
                                      : (lane & segment) | (step & ~segment);
  return source <= limit ? source : lane;
}
