#include "state.h"

#include <cstdio>

#include "card.h"
#include "counters.h"

void Blocks::insert(const void* start, int64_t bytes) {
  sizes_[static_cast<const char*>(start)] = bytes;
  total_ += bytes;
}

int64_t Blocks::erase(const void* start) {
  auto block = sizes_.extract(static_cast<const char*>(start));
  int64_t bytes = block ? block.mapped() : 0;
  total_ -= bytes;
  return bytes;
}

bool Blocks::contains(const void* address) const {
  auto after = sizes_.upper_bound(static_cast<const char*>(address));
  if (after == sizes_.begin()) return false;
  auto [start, bytes] = *std::prev(after);
  return address < start + bytes;
}

static State& process_state() {
  static State* state = new State;  // never destroyed: torch calls CUDA from its own destructors, at exit
  return *state;
}

Locked::Locked() { process_state().mutex.lock(); }
Locked::~Locked() { process_state().mutex.unlock(); }
State* Locked::operator->() const { return &process_state(); }

thread_local ThreadState this_thread;

cudaError_t fail(cudaError_t error) { return this_thread.last_error = error; }

cudaError_t violation(const char* what, cudaError_t error) {
  counters().violations.add();
  fprintf(stderr, "CUDA stand-in violation: %s\n", what);
  return fail(error);
}

bool is_captured(cudaStream_t stream) {
  Locked state;
  return state->capture && state->capture->streams.count(stream);
}

bool capture_restricts_this_thread() {
  Locked state;
  const auto& capture = state->capture;
  if (!capture || this_thread.capture_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture->thread == std::this_thread::get_id()) return capture->mode != cudaStreamCaptureModeRelaxed;
  return capture->mode == cudaStreamCaptureModeGlobal && this_thread.capture_mode == cudaStreamCaptureModeGlobal;
}

static bool fits(unsigned size, CUdevice_attribute limit) {
  return size >= 1 && size <= static_cast<unsigned>(card().attribute(limit));
}

cudaError_t launch(cudaStream_t stream, dim3 grid) {
  if (!fits(grid.x, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X) || !fits(grid.y, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y) ||
      !fits(grid.z, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)) {
    return violation("a grid that is empty or too large", cudaErrorInvalidConfiguration);
  }
  Locked state;
  if (is_captured(stream)) {
    state->capture->graph->nodes++;
    return cudaSuccess;
  }
  // CUDA would run it once, now, and every replay would silently lack it.
  if (capture_restricts_this_thread()) return violation("a launch on another stream during a capture");
  state->streams[stream].clock_ms += KERNEL_MS;
  counters().launches.add();
  return cudaSuccess;
}
