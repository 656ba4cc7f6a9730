/* What an instruction sees: one warp's registers, checked access to memory, and a way to fail. */
#pragma once
#include <stdint.h>

/* PTX's names for the integer types. */
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

enum { LANES = 32, MOST_WARPS = 32, MOST_COPIES = 16384 };
#define ALL_LANES 0xFFFFFFFFu
#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((cold, noinline))

/* Lanes that are at the same instruction. A warp has several paths while it is diverged. */
typedef struct {
  u32 next;   /* The index of their next instruction. */
  u32 lanes;  /* A mask. */
  u32 parked; /* That instruction needs the whole warp, so they wait for the others. */
} Path;

/* A cp.async that has left, and has not yet been waited for. */
typedef struct {
  u8 *target;
  u32 size;
  u32 group;
  u8 bytes[16];
} Copy;

typedef struct {
  u64 (*registers)[LANES]; /* Each is 64 bits wide, whatever its type. */
  u32 index;               /* In its program. */
  u32 inputs_awaited;      /* It has passed griddepcontrol.wait. */
  u64 steps;               /* Instructions run in this program. */

  u32 path_count; /* 0 once every lane has returned. */
  Path paths[LANES];

  u32 committed_groups;
  u32 first_copy, end_copy; /* The copies in flight, in a ring. */
  Copy copies[MOST_COPIES];
} Warp;

/* These expect `warp`, `operands` (register numbers) and `lanes` (the active ones) in scope. */
#define OPERAND(index) warp->registers[operands[index]]
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_ACTIVE_LANE EACH_LANE if (lanes >> lane & 1)
/* An address takes two operands: its base and its offset. */
#define ADDRESS(index) (OPERAND(index)[lane] + OPERAND((index) + 1)[lane])

/* Ends the launch, with a message that names the kernel, the program and the source line. */
void fault(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));
void count_flops(u64 flops);

/* memory.c. Each of these faults on an access that is wrong. */
const void *global_for_read(Warp *warp, u64 address, u32 size, u32 alignment);
void *global_for_atomic(Warp *warp, u64 address, u32 size);
void write_global(Warp *warp, u64 address, const void *values, u32 size);
void *shared_at(u32 address, u32 size);
