// The driver's calls that load and launch Triton's kernels, which the machine then runs.
#include <cstring>

#include "runtime.h"

namespace vgpu {

static std::mutex machine;
static std::atomic<bool> skipping;
static thread_local std::vector<Extent> next_extents;

static bool starts_early(const CUlaunchConfig *config) {
  for (unsigned each = 0; each < config->numAttrs; each++)
    if (config->attrs[each].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return true;
  return false;
}

static std::vector<u64> copy_arguments(const Kernel *kernel, void **values) {
  std::vector<u64> arguments(kernel->parameter_count);
  for (int each = 0; each < kernel->parameter_count; each++)
    memcpy(&arguments[each], values[each], kernel->parameters[each].size);
  return arguments;
}

static void run(Launch launch, const std::vector<u64> &arguments,
                const std::vector<Extent> &extents) {
  std::lock_guard<std::mutex> alone(machine);
  if (has_fault() || skipping) return;
  launch.arguments = arguments.data();
  launch.extents = extents.data();
  launch.extent_count = extents.size();
  if (const char *problem = run_grid(&launch)) report_fault(problem);
}

extern "C" {

// The storage that this thread's next launch may touch.
void vgpu_set_extents(const Extent *extents, int count) {
  next_extents.assign(extents, extents + count);
}

void vgpu_skip_kernels(bool skip) { skipping = skip; }

// The machine code is not used. A load may synchronise, so it counts as unsafe in a capture.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)image;
  return CUresult(check_unsafe_call());
}

// triton_launches.py then fills the kernel in from its PTX.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) {
  *function = (CUfunction) new Kernel{};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_WARPS * LANES : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **values,
                          void **) {
  auto kernel = (Kernel *)function;
  if (!kernel->code) return CUDA_ERROR_INVALID_IMAGE;
  if (config->gridDimY > 65535 || config->gridDimZ > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (config->sharedMemBytes > (unsigned)card().shared_per_block) return CUDA_ERROR_INVALID_VALUE;

  Launch launch = {kernel,
                   {config->gridDimX, config->gridDimY, config->gridDimZ},
                   config->sharedMemBytes,
                   starts_early(config)};
  auto work = [launch, arguments = copy_arguments(kernel, values), extents = next_extents] {
    run(launch, arguments, extents);
  };
  return CUresult(submit(config->hStream, work));
}

}  // extern "C"
}  // namespace vgpu
