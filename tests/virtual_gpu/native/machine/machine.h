/* The machine runs a kernel's PTX, from tables. library.py declares the same structures. */
#pragma once
#include "warp.h"

/* How an instruction moves its warp on. */
enum Flow {
  PLAIN,
  WHOLE_WARP, /* Plain, but diverged lanes must meet here first. */
  BRANCH,
  BARRIER,
  EXIT,
};

/* The first registers. The kernel's parameters follow them, then its constants, then the rest. */
enum { TID, LANE_ID, NTID, CTAID, NCTAID = CTAID + 3, FIRST_PARAMETER = NCTAID + 3 };

typedef struct {
  void (*handler)(Warp *warp, const s32 *operands, u32 lanes);
  s32 flow;
  s32 guard; /* The register of its predicate, or -1. */
  s32 guard_negated;
  s32 target;        /* Of a branch. */
  s32 first_operand; /* In Kernel.operands. */
  s32 line;          /* In Kernel.lines. */
} Instruction;

typedef struct {
  s32 size;
  s32 written_through; /* The address of some store or atomic derives from it. */
} Parameter;

/* docs/virtual-gpu.md says what each one counts. */
typedef struct {
  u64 launches, programs, steps, longest, read, written, flops;
} Counts;

typedef struct {
  const char *name;
  const char **lines; /* As "norm.py:12". */
  const Instruction *code;
  const s32 *operands; /* Register numbers: constants and offsets have registers too. */
  const Parameter *parameters;
  const u64 *constants;
  s32 parameter_count, constant_count, register_count, threads;
  Counts counts;
} Kernel;

/* The addresses of one tensor's storage. */
typedef struct {
  u64 start, end;
} Extent;

typedef struct {
  Kernel *kernel;
  u32 grid[3];
  u32 shared_size;
  int starts_early;     /* By programmatic dependent launch. */
  const u64 *arguments; /* One for each parameter. */
  const Extent *extents;
  int extent_count;
} Launch;

/* Runs a whole grid. Returns NULL, or what went wrong. One thread may call it at a time. */
const char *run_grid(const Launch *launch);

/* Says that the last grid has ended for every later one, as it has after any other work. */
void settle_memory(void);
