/* cp.async. A copy's target is NaN from when it leaves until it is waited for. */
#pragma once
#include "warp.h"

/* The operands are the shared address, the global address and the size. The one at `wanted_at` says
   how many bytes to read; the rest are zeros. */
void start_copies(Warp *warp, const s32 *operands, u32 lanes, int wanted_at);
void commit_copies(Warp *warp);
/* Lands every committed group but the latest `spared`. */
void await_copies(Warp *warp, u32 spared);
