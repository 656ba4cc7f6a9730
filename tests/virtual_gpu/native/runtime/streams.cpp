// Streams, events and copies. A stream runs nothing until something waits for it, so a missing
// wait, or a buffer that is reused too soon, gives wrong data every time.
#include <cstring>
#include <map>
#include <string>

#include "runtime.h"

namespace vgpu {

// A place in a stream: it is reached once that much of the stream's work is done.
struct Event {
  Stream *stream = nullptr;
  long position = 0;
};

static auto &streams = *new std::map<cudaStream_t, Stream>;

Stream *stream_of(cudaStream_t handle) {
  Lock lock(tables);
  return &streams[handle];
}

cudaError_t submit(cudaStream_t handle, Work work) {
  Lock lock(tables);
  Stream *stream = stream_of(handle);
  if (stream->capture) return record(stream->capture, std::move(work));
  // A card would run it once, and leave it out of the graph.
  if (thread_is_capturing()) report_fault("work escapes a capture");
  stream->queue.push_back(std::move(work));
  stream->queued++;
  return cudaSuccess;
}

static Event end_of(Stream *stream) { return {stream, stream->queued}; }

static bool is_reached(Event event) {
  return !event.stream || event.stream->done >= event.position;
}

static Work take_next(Stream *stream) {
  Lock lock(tables);
  Work work = std::move(stream->queue.front());
  stream->queue.pop_front();
  return work;
}

// The thread that waits does the work.
static void run_until(Event event) {
  if (is_reached(event)) return;
  Lock alone(event.stream->running);
  while (!is_reached(event)) {
    take_next(event.stream)();
    event.stream->done++;
  }
}

void drain_every_stream() {
  std::vector<Event> ends;
  {
    Lock lock(tables);
    for (auto &[handle, stream] : streams) ends.push_back(end_of(&stream));
  }
  for (Event end : ends) run_until(end);
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// A handle only has to differ from every other.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned, int) {
  *handle = (cudaStream_t) new char;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Stream *stream = stream_of(handle);
  RETURN_IF_FAILED(check_wait_for(stream));
  run_until(end_of(stream));
  return result_of_wait();
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Stream *stream = stream_of(handle);
  RETURN_IF_FAILED(check_wait_for(stream));
  return is_reached(end_of(stream)) ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_FAILED(check_wait_for_device());
  drain_every_stream();
  return result_of_wait();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  *event = (cudaEvent_t) new Event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Event *)event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *(Event *)event = end_of(stream_of(stream));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RETURN_IF_FAILED(check_unsafe_call());
  return is_reached(*(Event *)event) ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RETURN_IF_FAILED(check_unsafe_call());
  run_until(*(Event *)event);
  return result_of_wait();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  return submit(stream, [event = *(Event *)handle] { run_until(event); });
}

// There is no clock here. A constant lets timing code run, and must never be reported as a speed.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  return submit(stream, [=] { memset(target, value, size); });
}

// As on a card, pageable memory is read before the call returns, and a copy into it is waited for.
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  Work copy = [=] { memmove(target, source, size); };
  if (memory_type(source) == cudaMemoryTypeUnregistered) {
    copy = [=, staged = std::string((const char *)source, size)] {
      memcpy(target, staged.data(), size);
    };
  }
  RETURN_IF_FAILED(submit(stream, [copy = std::move(copy)] {
    settle_memory();
    copy();
  }));
  bool into_pageable = memory_type(target) == cudaMemoryTypeUnregistered;
  return into_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

}  // extern "C"
}  // namespace vgpu
