/* Runs a grid, one program at a time. Each warp runs alone up to its next barrier, and the order of
   programs and of warps flips at random, so that code which needs one order gives itself away. */
#include "machine.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "memory.h"
#include "races.h"

enum { MOST_STEPS = 2000000000 };

static Kernel *kernel;
static u32 program[3];
static const Instruction *current;
static Warp warps[MOST_WARPS];
static jmp_buf after_fault;
static char message[600];

void fault(const char *format, ...) {
  const char *line = current ? kernel->lines[current->line] : "its launch";
  int used = snprintf(message, sizeof message, "%.200s, program (%u, %u, %u), %.200s: ",
                      kernel->name, program[0], program[1], program[2], line);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  longjmp(after_fault, 1);
}

void count_flops(u64 flops) { kernel->counts.flops += flops; }

/* The seed is fixed, so that a run can be repeated. */
static int toss_coin(void) {
  static u32 state = 1;
  state = state * 1664525 + 1013904223;
  return state >> 31;
}

static void remove_path(Warp *warp, Path *path) { *path = warp->paths[--warp->path_count]; }

static void join_paths_that_meet(Warp *warp) {
  Path *paths = warp->paths;
  for (u32 one = 0; one < warp->path_count; one++) {
    for (u32 other = warp->path_count - 1; other > one; other--) {
      if (paths[other].next != paths[one].next) continue;
      paths[one].lanes |= paths[other].lanes;
      paths[one].parked = 0;
      remove_path(warp, &paths[other]);
    }
  }
}

/* Of a diverged warp, the lanes that are furthest behind go on, so that they catch the rest up. */
static Path *choose_path(Warp *warp) {
  join_paths_that_meet(warp);
  Path *earliest = NULL;
  for (Path *path = warp->paths; path < warp->paths + warp->path_count; path++) {
    if (path->parked && warp->path_count > 1) continue;
    if (!earliest || path->next < earliest->next) earliest = path;
  }
  if (!earliest) fault("a warp's lanes wait at different instructions");
  return earliest;
}

static u32 lanes_that_pass_guard(const Warp *warp, const Instruction *instruction) {
  if (instruction->guard < 0) return ALL_LANES;
  const u64 *predicate = warp->registers[instruction->guard];
  u32 holds = 0;
  EACH_LANE holds |= (u32)(predicate[lane] & 1) << lane;
  return instruction->guard_negated ? ~holds : holds;
}

static void branch(Warp *warp, Path *path, u32 lanes, u32 target) {
  if (warp->steps > MOST_STEPS) fault("a loop that does not end");
  if (lanes == path->lanes) {
    path->next = target;
  } else {
    path->lanes &= ~lanes;
    warp->paths[warp->path_count++] = (Path){.next = target, .lanes = lanes};
  }
}

static void run_to_barrier(Warp *warp) {
  while (warp->path_count) {
    Path *path = warp->path_count == 1 ? warp->paths : choose_path(warp);
    const Instruction *instruction = current = &kernel->code[path->next];
    enum Flow flow = instruction->flow;
    if (warp->path_count > 1 && (flow == WHOLE_WARP || flow == BARRIER)) {
      path->parked = 1;
      continue;
    }
    u32 lanes = path->lanes & lanes_that_pass_guard(warp, instruction);
    path->next++;
    warp->steps++;
    if (!lanes) continue;

    if (flow == PLAIN || flow == WHOLE_WARP) {
      instruction->handler(warp, kernel->operands + instruction->first_operand, lanes);
    } else if (flow == BRANCH) {
      branch(warp, path, lanes, instruction->target);
    } else if (flow == EXIT) {
      path->lanes &= ~lanes;
      if (!path->lanes) remove_path(warp, path);
    } else {
      return;
    }
  }
}

static void fill_register(Warp *warp, int index, u64 value) {
  EACH_LANE warp->registers[index][lane] = value;
}

/* Fills the registers that are the same in every program. */
static void prepare_warp(Warp *warp, u32 index, const Launch *launch) {
  warp->index = index;
  warp->registers = realloc(warp->registers, kernel->register_count * sizeof *warp->registers);
  EACH_LANE {
    warp->registers[TID][lane] = index * LANES + lane;
    warp->registers[LANE_ID][lane] = lane;
  }
  fill_register(warp, NTID, kernel->threads);
  for (int axis = 0; axis < 3; axis++) fill_register(warp, NCTAID + axis, launch->grid[axis]);
  int next = FIRST_PARAMETER;
  for (int each = 0; each < kernel->parameter_count; each++)
    fill_register(warp, next++, launch->arguments[each]);
  for (int each = 0; each < kernel->constant_count; each++)
    fill_register(warp, next++, kernel->constants[each]);
}

static void restart_warp(Warp *warp) {
  for (int axis = 0; axis < 3; axis++) fill_register(warp, CTAID + axis, program[axis]);
  warp->paths[0] = (Path){.next = 0, .lanes = ALL_LANES};
  warp->path_count = 1;
  warp->steps = 0;
  warp->inputs_awaited = 0;
  warp->committed_groups = warp->first_copy = warp->end_copy = 0;
}

static void run_program(int warp_count) {
  spoil_shared_memory();
  begin_program();
  for (int index = 0; index < warp_count; index++) restart_warp(&warps[index]);
  for (int running = 1; running;) {
    begin_interval();
    running = 0;
    int backwards = toss_coin();
    for (int turn = 0; turn < warp_count; turn++) {
      Warp *warp = &warps[backwards ? warp_count - 1 - turn : turn];
      run_to_barrier(warp);
      running |= warp->path_count;
    }
  }
  for (int index = 0; index < warp_count; index++) kernel->counts.steps += warps[index].steps;
  kernel->counts.programs++;
}

static void run_programs(const Launch *launch) {
  const u32 *grid = launch->grid;
  int warp_count = kernel->threads / LANES;
  for (int index = 0; index < warp_count; index++) prepare_warp(&warps[index], index, launch);

  u64 total = (u64)grid[0] * grid[1] * grid[2];
  u64 longest = 0;
  int backwards = toss_coin();
  for (u64 turn = 0; turn < total; turn++) {
    u64 index = backwards ? total - 1 - turn : turn;
    program[0] = index % grid[0];
    program[1] = index / grid[0] % grid[1];
    program[2] = index / grid[0] / grid[1];
    run_program(warp_count);
    if (warps[0].steps > longest) longest = warps[0].steps;
  }
  kernel->counts.launches++;
  kernel->counts.longest += longest;
}

const char *run_grid(const Launch *launch) {
  kernel = launch->kernel;
  current = NULL;
  begin_grid();
  open_memory(launch);
  if (setjmp(after_fault)) {
    close_memory();
    return message;
  }
  run_programs(launch);
  close_memory();
  return NULL;
}
