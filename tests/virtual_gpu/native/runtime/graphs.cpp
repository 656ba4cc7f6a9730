// Graphs, and the rules of a capture. A forbidden call fails and breaks the capture; from then on
// its stream refuses work, and ending the capture fails but leaves the stream fit for use.
#include <list>
#include <thread>
#include <utility>

#include "runtime.h"

namespace vgpu {

using Graph = std::vector<Work>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Graph *graph;
  bool broken = false;
};

static auto &captures = *new std::list<Capture>;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static bool is_own(const Capture &capture) { return capture.thread == std::this_thread::get_id(); }

bool thread_is_capturing() {
  Lock lock(tables);
  for (Capture &capture : captures)
    if (is_own(capture)) return true;
  return false;
}

cudaError_t record(Capture *capture, Work work) {
  if (capture->broken) return fail(cudaErrorStreamCaptureInvalidated);
  capture->graph->push_back(std::move(work));
  return cudaSuccess;
}

template <typename Predicate>
static cudaError_t break_captures(Predicate forbids_the_call) {
  Lock lock(tables);
  cudaError_t result = cudaSuccess;
  for (Capture &capture : captures) {
    if (!forbids_the_call(capture)) continue;
    capture.broken = true;
    result = fail(cudaErrorStreamCaptureUnsupported);
  }
  return result;
}

// The rules are those of cudaThreadExchangeStreamCaptureMode's documentation.
cudaError_t check_unsafe_call() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return break_captures([](const Capture &capture) {
    if (is_own(capture)) return capture.mode != cudaStreamCaptureModeRelaxed;
    return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == capture.mode;
  });
}

// No mode allows a wait for work that is only being recorded.
cudaError_t check_wait_for(Stream *stream) {
  RETURN_IF_FAILED(break_captures([=](const Capture &each) { return &each == stream->capture; }));
  return check_unsafe_call();
}

cudaError_t check_wait_for_device() {
  return break_captures([](const Capture &) { return true; });
}

// Freeing a graph is among the unsafe calls.
static cudaError_t destroy(Graph *graph) {
  RETURN_IF_FAILED(check_unsafe_call());
  delete graph;
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long last_id;
  Lock lock(tables);
  Stream *stream = stream_of(handle);
  if (!handle) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  captures.push_back({++last_id, mode, std::this_thread::get_id(), new Graph});
  stream->capture = &captures.back();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  Lock lock(tables);
  Capture *open = std::exchange(stream_of(handle)->capture, nullptr);
  *graph = nullptr;
  if (!open) return fail(cudaErrorIllegalState);
  Capture ended = *open;
  captures.remove_if([=](const Capture &each) { return each.id == ended.id; });
  if (ended.broken) {
    delete ended.graph;
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = (cudaGraph_t)ended.graph;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *) {
  Lock lock(tables);
  const Capture *capture = stream_of(handle)->capture;
  *status = cudaStreamCaptureStatusNone;
  if (!capture) return cudaSuccess;
  *status = capture->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture->id;
  if (graph) *graph = (cudaGraph_t)capture->graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  *count = ((Graph *)graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = (cudaGraphExec_t) new Graph(*(Graph *)graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Work &work : *(Graph *)executable) RETURN_IF_FAILED(submit(stream, work));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy((Graph *)graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return destroy((Graph *)executable);
}

}  // extern "C"
}  // namespace vgpu
