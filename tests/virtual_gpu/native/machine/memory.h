/* What the machine tells its memory. warp.h declares the accesses themselves. */
#pragma once
#include "machine.h"

/* Until it is closed, a kernel may touch this launch's tensors and shared memory, and no more. */
void open_memory(const Launch *launch);
void close_memory(void);

/* Fills shared memory with NaN, as each program starts. */
void spoil_shared_memory(void);
