// The CUDA driver, through which Triton loads and launches its kernels.
#include <cuda.h>

#include <cstdio>

#include "card.h"
#include "counters.h"
#include "state.h"

// The two families of errors have the same numbers.
static CUresult as_result(cudaError_t error) { return static_cast<CUresult>(error); }

// Contexts, modules and functions carry nothing, so all have one address.
template <typename Handle>
static CUresult give(Handle* handle) {
  static int64_t nothing;
  *handle = reinterpret_cast<Handle>(&nothing);
  return CUDA_SUCCESS;
}

// An old driver starts like any other. It is the newer runtime that refuses it, in cudaGetDeviceCount.
CUresult cuInit(unsigned) { return card().visible_gpus ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int* version) {
  *version = card().driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static thread_local char buffer[32];
  snprintf(buffer, sizeof buffer, "CUresult %d", error);
  *text = buffer;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) { return cuGetErrorString(error, name); }

// Devices and contexts

CUresult cuDeviceGetCount(int* count) {
  *count = card().visible_gpus;
  return cuInit(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < card().visible_gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = card().attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == this_thread.device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, this_thread.device); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

// Triton's launcher links against these two, and calls them only for a kernel that prints.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  counters().module_loads.add();
  if (capture_restricts_this_thread()) return as_result(violation("a kernel loaded during a capture"));
  return give(module);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give(function); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  bool asks_threads = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
  *value = asks_threads ? card().attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK) : 0;
  return CUDA_SUCCESS;
}

// Triton asks this of every tensor that it passes to a kernel, which shows what a graph will read and write.
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  Locked state;
  auto* address = reinterpret_cast<const void*>(pointer);
  if (!state->device_memory.contains(address)) return CUDA_ERROR_INVALID_VALUE;
  auto& capture = state->capture;
  if (capture && capture->thread == std::this_thread::get_id()) capture->graph->addresses.insert(address);
  *static_cast<CUdeviceptr*>(answer) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return as_result(launch(stream, {grid_x, grid_y, grid_z}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return as_result(launch(config->hStream, {config->gridDimX, config->gridDimY, config->gridDimZ}));
}
