// The CUDA runtime: device memory, pinned memory and copies.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "card.h"
#include "counters.h"
#include "state.h"

static int64_t free_device_bytes() {
  Locked state;
  int64_t taken = card().taken_bytes + counters().taken_device_bytes.value;
  int64_t left = card().memory_bytes - CONTEXT_BYTES - taken - state->device_memory.bytes();
  return state->crowded ? 0 : std::max<int64_t>(left, 0);
}

static bool is_pinned(const void* address) {
  Locked state;
  return state->allocated_host_memory.contains(address) || state->registered_host_memory.contains(address);
}

static void* map(size_t bytes, int protection) {
  return mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_device_bytes();
  *total = card().memory_bytes;
  return cudaSuccess;
}

// Device memory is addresses alone: it takes no RAM, and the host crashes if it touches any.
cudaError_t cudaMalloc(void** address, size_t size) {
  if (capture_restricts_this_thread()) return violation("cudaMalloc during a capture");
  Locked state;
  int64_t bytes = size;
  state->crowded |= state->device_memory.bytes() + bytes > card().crowded_at_bytes;
  if (bytes > free_device_bytes()) {
    counters().failed_allocations.add();
    return fail(cudaErrorMemoryAllocation);
  }
  *address = map(bytes, PROT_NONE);
  state->device_memory.insert(*address, bytes);
  counters().peak_device_bytes.raise_to(state->device_memory.bytes());
  return cudaSuccess;
}

// The addresses stay mapped, so that no later block can make a stale one look valid.
cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (capture_restricts_this_thread()) return violation("cudaFree during a capture");
  Locked state;
  if (!state->device_memory.erase(address)) return fail(cudaErrorInvalidValue);
  state->frees++;
  counters().syncs.add();  // it waits for the whole device
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (capture_restricts_this_thread()) return violation("cudaHostAlloc during a capture");
  Locked state;
  *address = map(bytes, PROT_READ | PROT_WRITE);
  state->allocated_host_memory.insert(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  if (capture_restricts_this_thread()) return violation("cudaFreeHost during a capture");
  Locked state;
  munmap(address, state->allocated_host_memory.erase(address));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  if (capture_restricts_this_thread()) return violation("cudaHostRegister during a capture");
  Locked state;
  int64_t bytes = size;
  if (state->registered_host_memory.bytes() + bytes > card().pinnable_bytes) return fail(cudaErrorMemoryAllocation);
  if (is_pinned(address)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  state->registered_host_memory.insert(address, bytes);
  counters().registered_host_bytes.add(bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Locked state;
  int64_t bytes = state->registered_host_memory.erase(address);
  counters().registered_host_bytes.add(-bytes);
  return bytes ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Locked state;
  *attributes = {};
  attributes->device = this_thread.device;
  attributes->type = state->device_memory.contains(address) ? cudaMemoryTypeDevice
                     : is_pinned(address)                   ? cudaMemoryTypeHost
                                                            : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return launch(stream); }

// Whatever is read from the device is zeros.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  Locked state;
  bool to_device = state->device_memory.contains(target);
  if (to_device && state->device_memory.contains(source)) return launch(stream);
  // CUDA allows it if the memory is pinned, but replays would then use a buffer that torch has given to others.
  if (is_captured(stream)) return violation("a copy to or from the host in a graph");
  if (!to_device) memset(target, 0, bytes);

  const char* host = static_cast<const char*>(to_device ? source : target);
  (is_pinned(host) && is_pinned(host + bytes - 1) ? counters().pinned_copies : counters().pageable_copies).add();
  Stream& queue = state->streams[stream];
  queue.clock_ms += COPY_MS;
  counters().most_queued_copies.raise_to(++queue.copies_queued - queue.copies_seen_done);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}
