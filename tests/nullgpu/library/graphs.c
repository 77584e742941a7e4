/* Capturing and replaying graphs. A graph is a list of work, which a replay runs in order on one stream. */
#include "nullgpu.h"

int64_t nullgpu_kernels_captured;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t invalidate(Graph *capture, cudaError_t error) {
    capture->is_invalidated = true;
    return fail(error);
}

/* For the calls that CUDA regards as unsafe. The rule is in the reference of cudaThreadExchangeStreamCaptureMode. */
cudaError_t refuse_during_capture(void) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    LOCK_STATE;
    for (Stream *stream = all_streams; stream; stream = stream->next) {
        Graph *capture = stream->capture;
        if (!capture || capture->mode == cudaStreamCaptureModeRelaxed) continue;
        bool both_are_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
        if (both_are_global || pthread_equal(capture->thread, pthread_self()))
            return invalidate(capture, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

cudaError_t add_to_capture(Graph *capture, Work work) {
    LOCK_STATE;
    if (capture->is_invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    nullgpu_kernels_captured += work.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    bool is_memset = work.kind == CUPTI_ACTIVITY_KIND_MEMSET;
    if (settings.graph_copies_as_kernels && (is_memset || work.direction == CUPTI_ACTIVITY_MEMCPY_KIND_DTOD)) {
        work.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
        work.name = is_memset ? "memset32" : "memcpy32_post";
    }
    capture->nodes = realloc(capture->nodes, (capture->node_count + 1) * sizeof work);
    capture->nodes[capture->node_count++] = work;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return (CUresult)cudaThreadExchangeStreamCaptureMode((enum cudaStreamCaptureMode *)mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static uint32_t graph_count;
    report_call(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2);
    LOCK_STATE;
    Graph *graph = malloc(sizeof *graph);
    *graph = (Graph){.id = ++graph_count, .mode = mode, .thread = pthread_self()};
    stream_of(stream)->capture = graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *result) {
    report_call(CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture);
    LOCK_STATE;
    Graph *graph = stream_of(handle)->capture;
    if (!graph) return fail(cudaErrorIllegalState);
    for (Stream *stream = all_streams; stream; stream = stream->next)
        if (stream->capture == graph) stream->capture = NULL;
    *result = graph->is_invalidated ? NULL : (cudaGraph_t)graph;
    return graph->is_invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    Graph *graph = stream_of(stream)->capture;
    if (!graph) *status = cudaStreamCaptureStatusNone;
    else *status = graph->is_invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *result, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    Graph *graph = stream_of(stream)->capture;
    if (id) *id = graph ? graph->id : 0;
    if (result) *result = (cudaGraph_t)graph;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = ((Graph *)graph)->node_count;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
    Graph *graph = (Graph *)executable;
    Stream *stream = stream_of(handle);
    if (stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported);
    run(stream, CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, graph->nodes, graph->node_count, graph->id);
    return cudaSuccess;
}

/* The same through the driver */

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return (CUresult)cudaStreamBeginCapture(stream, (enum cudaStreamCaptureMode)mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return (CUresult)cudaStreamEndCapture(stream, graph); }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { return (CUresult)cudaGraphLaunch(executable, stream); }

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    return (CUresult)cudaGraphInstantiateWithFlags(executable, graph, flags);
}
