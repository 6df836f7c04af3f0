// The CUDA runtime: streams, events, captures and graphs.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <utility>

#include "counters.h"
#include "state.h"

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = reinterpret_cast<cudaStream_t>(new int64_t);  // only its address matters
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (is_captured(stream) || capture_restricts_this_thread()) return violation("a wait for a stream during a capture");
  Locked state;
  Stream& queue = state->streams[stream];
  queue.copies_seen_done = queue.copies_queued;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  counters().syncs.add();
  return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize() {
  Locked state;
  counters().syncs.add();
  if (state->capture) return violation("a wait for the device during a capture");
  for (auto& [stream, queue] : state->streams) queue.copies_seen_done = queue.copies_queued;
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Locked state;
  *event = {stream, state->streams[stream], is_captured(stream)};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->captured) return violation("a wait for an event that is in a graph", cudaErrorCapturedEvent);
  if (capture_restricts_this_thread()) return violation("a wait for an event during a capture");
  Locked state;
  Stream& queue = state->streams[event->stream];
  queue.copies_seen_done = std::max(queue.copies_seen_done, event->recorded.copies_queued);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = end->recorded.clock_ms - start->recorded.clock_ms;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Locked state;
  if (is_captured(stream) && !event->captured) {
    return violation("a graph that waits for an event from outside it", cudaErrorStreamCaptureIsolation);
  }
  if (state->capture && event->captured) state->capture->streams.insert(stream);
  return cudaSuccess;
}

// Captures

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, this_thread.capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  Locked state;
  if (!stream) return violation("a capture of the default stream");
  if (state->capture) return violation("a capture during a capture", cudaErrorIllegalState);
  state->capture = Capture{new CUgraph_st, ++last_id, mode, std::this_thread::get_id(), {stream}};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Locked state;
  if (!is_captured(stream)) return violation("the end of a capture that had not begun", cudaErrorIllegalState);
  *graph = state->capture->graph;
  state->capture.reset();
  counters().captures.add();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Locked state;
  if (is_captured(stream)) {
    if (id) *id = state->capture->id;
    if (graph) *graph = state->capture->graph;
    if (dependencies) *dependencies = 0;
  }
  return cudaStreamIsCapturing(stream, status);
}

// Graphs. An executable one is a copy of the captured one.

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Locked state;
  auto* graph = reinterpret_cast<cudaGraph_t>(executable);
  if (is_captured(stream)) return violation("a replay during a capture");
  if (graph->frees_checked != state->frees) {  // checking at every replay would show in the benchmark
    for (const void* address : graph->addresses) {
      if (!state->device_memory.contains(address)) {
        return violation("a replay over memory that was freed", cudaErrorIllegalAddress);
      }
    }
    graph->frees_checked = state->frees;
  }
  state->streams[stream].clock_ms += graph->nodes * KERNEL_MS;
  counters().replays.add();
  return cudaSuccess;
}

// Python's garbage collector can do this at any moment.
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (capture_restricts_this_thread()) return violation("a graph destroyed during a capture");
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}
