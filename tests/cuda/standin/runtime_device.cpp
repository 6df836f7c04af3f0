// The CUDA runtime: finding and describing the GPU, errors, and torch's own kernels.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "card.h"
#include "state.h"

cudaError_t cudaGetDeviceCount(int* count) {
  if (card().driver_version / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
  *count = card().visible_gpus;
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = card().driver_version;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = this_thread.device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= card().visible_gpus) return fail(cudaErrorInvalidDevice);
  this_thread.device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = card().attribute(static_cast<CUdevice_attribute>(which));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  const Card& gpu = card();
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->totalGlobalMem = gpu.memory_bytes;
  properties->major = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  properties->minor = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  properties->multiProcessorCount = gpu.multiprocessors;
  properties->warpSize = gpu.attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  properties->l2CacheSize = gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  properties->maxThreadsPerBlock = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  properties->maxThreadsPerMultiProcessor = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  properties->maxBlocksPerMultiProcessor = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  properties->regsPerBlock = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  properties->regsPerMultiprocessor = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  properties->sharedMemPerBlock = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  properties->sharedMemPerBlockOptin = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  properties->sharedMemPerMultiprocessor = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = gpu.attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis));
    properties->maxGridSize[axis] = gpu.attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis));
  }
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(this_thread.last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return this_thread.last_error; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = card().attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  // torch has no code for sm_89, which runs that for sm_86, and CUB refuses a version that was not compiled.
  attributes->ptxVersion = attributes->binaryVersion = card().capability == 89 ? 86 : card().capability;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream, config->gridDim);
}

// nvcc turns `kernel<<<...>>>(...)` into these four calls. Their declarations are for nvcc alone.
static thread_local cudaLaunchConfig_t pushed;

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared_bytes = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid);
}

}  // extern "C"
