// Streams, events and graphs.
#include <chrono>
#include <utility>

#include "gpu.h"

using namespace standin;

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return answer(out, Access()->new_stream(thread.device));
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Access machine;
  return resolve(stream)->is_idle() ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  const Access machine;
  ++machine->counts.waits;
  resolve(handle)->finish(resolve(handle)->queued());
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  const Access machine;
  ++machine->counts.waits;
  machine->finish(thread.device);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  return answer(out, new CUevent_st);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Access machine;
  const cudaStream_t stream = resolve(handle);
  const std::chrono::duration<double, std::milli> now =
      std::chrono::steady_clock::now().time_since_epoch();
  return answer(event, CUevent_st{stream, stream->queued(), stream->capture, now.count()});
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return answer(milliseconds, end->milliseconds - start->milliseconds);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  if (event->capture) return fail(cudaErrorCapturedEvent);
  const Access machine;
  return event->is_done() ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  if (event->capture) return fail(cudaErrorCapturedEvent);
  const Access machine;
  ++machine->counts.waits;
  if (event->stream) event->stream->finish(event->position);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const Access machine;
  const cudaStream_t stream = resolve(handle);
  if (event->capture) {
    if (event->capture != machine->capture) return fail(cudaErrorCapturedEvent);
    stream->capture = event->capture;  // the stream joins the capture
  } else if (stream->capture && event->stream) {
    stream->capture->invalidated = true;
    return fail(cudaErrorStreamCaptureIsolation);
  } else if (!event->is_done()) {
    stream->pending.push_back([awaited = *event] { awaited.stream->finish(awaited.position); });
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, std::exchange(thread.capture_mode, *mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static unsigned long long captures = 0;
  const Access machine;
  if (machine->capture) return fail(cudaErrorIllegalState);
  machine->capture = resolve(stream)->capture = new CUgraph_st{{}, ++captures};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* out) {
  const Access machine;
  const cudaGraph_t graph = std::exchange(machine->capture, nullptr);
  if (!graph) return fail(cudaErrorIllegalState);
  for (cudaStream_t stream : machine->streams) stream->capture = nullptr;
  *out = graph->invalidated ? nullptr : graph;
  return *out ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_active = resolve(stream)->capture;
  return answer(status, is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const cudaGraph_t capture = resolve(stream)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, graph->nodes.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(out, new CUgraphExec_st{graph->nodes});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const Access machine;
  for (const Work& node : graph->nodes) resolve(stream)->submit(node);
  return cudaSuccess;
}

// Graphs are kept, since events tell captures apart by their addresses.
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

void standin_stall(cudaStream_t stream) {
  const Access machine;
  resolve(stream)->pending.push_back([] {});
}

}  // extern "C"
