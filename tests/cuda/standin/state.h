// What one process has made on its GPU, and the rules that the runtime, the driver and the libraries share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

// Blocks of memory that do not overlap.
class Blocks {
 public:
  void insert(const void* start, int64_t bytes);
  int64_t erase(const void* start);  // its bytes, or 0 if no block starts there
  bool contains(const void* address) const;
  int64_t bytes() const { return total_; }

 private:
  std::map<const char*, int64_t> sizes_;
  int64_t total_ = 0;
};

// Work is done as soon as it is queued, but only a wait or a query tells the host so.
struct Stream {
  double clock_ms = 0;
  int64_t copies_queued = 0;  // to and from the host, since the start
  int64_t copies_seen_done = 0;
};

// CUDA's headers leave these two types incomplete, so its handles can point straight at them.
struct CUevent_st {
  cudaStream_t stream = nullptr;
  Stream recorded;  // the stream as it then was
  bool captured = false;
};

struct CUgraph_st {
  int64_t nodes = 0;
  std::set<const void*> addresses;  // that its Triton kernels were given
  int64_t frees_checked = -1;       // `State::frees` when they were last found allocated
};

struct Capture {
  cudaGraph_t graph;
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::set<cudaStream_t> streams;  // the first, and those that have waited for one of its events
};

struct State {
  std::recursive_mutex mutex;
  Blocks device_memory, allocated_host_memory, registered_host_memory;
  int64_t frees = 0;
  bool crowded = false;  // see Card::crowded_at_bytes
  std::map<cudaStream_t, Stream> streams;
  std::optional<Capture> capture;  // one at a time, as in torch
};

// The only way to the state: `Locked state;` holds its mutex until the end of the scope.
class Locked {
 public:
  Locked();
  ~Locked();
  State* operator->() const;
};

struct ThreadState {
  int device = 0;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaError_t last_error = cudaSuccess;
};
extern thread_local ThreadState this_thread;

// The events' clock counts work and not time, so that choices which rest on measured rates repeat.
constexpr double KERNEL_MS = 0.1;
constexpr double COPY_MS = 0.001;

// Returns the error, and leaves it for this thread's next cudaGetLastError, as the runtime does.
cudaError_t fail(cudaError_t error);

// Counts and prints a broken rule, and fails with `error`.
cudaError_t violation(const char* what, cudaError_t error = cudaErrorStreamCaptureUnsupported);

bool is_captured(cudaStream_t stream);

// Whether a capture forbids this thread to allocate, free, load or wait.
bool capture_restricts_this_thread();

// Adds one operation to the stream, or to the graph that is being captured from it.
cudaError_t launch(cudaStream_t stream, dim3 grid = {});
