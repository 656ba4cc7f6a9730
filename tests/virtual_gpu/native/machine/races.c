/* Keeps a stamp of who touched each byte. races.h says what a race is. */
#include "races.h"

#include <string.h>
#include <sys/mman.h>

/* The least stamps of this grid, of this program and of this interval. */
static Stamp grid_start, program_start, interval_start;

/* Small tensors' stamps come from a pool, whose pages stay mapped. It needs no clearing between
   grids, since an earlier grid's stamp is nobody's. */
enum { POOL_SIZE = 32 << 20 };
static Stamp pool[POOL_SIZE];
static u64 pool_used;

void begin_grid(void) {
  if (interval_start > UINT32_MAX / 2) {
    memset(pool, 0, sizeof pool);
    interval_start = 0;
  }
  grid_start = interval_start + MOST_WARPS;
  pool_used = 0;
}

void begin_program(void) { program_start = interval_start + MOST_WARPS; }

void begin_interval(void) {
  interval_start += MOST_WARPS;
  if (!interval_start) fault("more barriers in one launch than can be counted");
}

/* Whether nothing orders an earlier access before the one that is stamped `own`. */
INLINE int unordered(Stamp earlier, Stamp own) {
  int other_program = (earlier >= grid_start) & (earlier < program_start);
  int other_warp = (earlier >= interval_start) & (earlier != own);
  return other_program | other_warp;
}

COLD void report_race(Stamp earlier, enum Access theirs, enum Access ours) {
  static const char *const OURS[] = {"reads", "overwrites", "atomically updates"};
  static const char *const THEIRS[] = {"read", "wrote", "atomically updated"};
  const char *who =
      earlier < program_start ? "another program" : "another warp, with no barrier since,";
  fault("a race: this %s what %s %s", OURS[ours], who, THEIRS[theirs]);
}

/* Only the pages that are stamped take memory. */
COLD Stamp *new_stamps(u64 count) {
  if (count <= POOL_SIZE - pool_used) {
    pool_used += count;
    return pool + pool_used - count;
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  Stamp *stamps = mmap(NULL, count * sizeof(Stamp), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stamps == MAP_FAILED) fault("the host has no room to watch %lu bytes for races", count);
  return stamps;
}

/* One stamp for each byte is enough. An unordered one stays: its warp has finished the interval,
   so whatever would race with this access races with that one too. */
static void stamp(History *history, Stamp own, u64 offset, u32 size, enum Access access) {
  if (!history->stamps[access]) history->stamps[access] = new_stamps(history->size);
  Stamp *restrict stamps = history->stamps[access] + offset;
  for (u32 byte = 0; byte < size; byte++)
    stamps[byte] = unordered(stamps[byte], own) ? stamps[byte] : own;
}

void record_access(History *history, const Warp *warp, u64 offset, u32 size, enum Access access) {
  Stamp own = interval_start + warp->index;
  for (enum Access theirs = READ; theirs < ACCESS_KINDS; theirs++) {
    if (!history->stamps[theirs] || (theirs == access && access != WRITE)) continue;
    const Stamp *stamps = history->stamps[theirs] + offset;
    Stamp rival = 0;
    for (u32 byte = 0; byte < size; byte++) {
      Stamp found = unordered(stamps[byte], own) ? stamps[byte] : 0;
      rival = found > rival ? found : rival;
    }
    if (rival) report_race(rival, theirs, access);
  }
  stamp(history, own, offset, size, access);
}

void record_rewrite(History *history, const Warp *warp, u64 offset, u32 size) {
  stamp(history, interval_start + warp->index, offset, size, READ);
}

void forget(History *history) {
  for (enum Access access = READ; access < ACCESS_KINDS; access++) {
    Stamp *stamps = history->stamps[access];
    int pooled = pool <= stamps && stamps < pool + POOL_SIZE;
    if (stamps && !pooled) munmap(stamps, history->size * sizeof(Stamp));
  }
}
