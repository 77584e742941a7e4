/* Streams and events. A stream is only the time until which it is busy, and an event is a reading of that time. */
#include "nullgpu.h"

enum { FIRST_STREAM_ID = 7 }; /* CUPTI gives this one to the default stream of the first device. */

struct CUevent_st {
    int device;
    unsigned flags;
    int64_t completes_at; /* 0 until it is recorded. */
    Graph *capture;       /* The capture in which it was last recorded. */
};

Stream *all_streams;

static Stream *new_stream(int device) {
    LOCK_STATE;
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){
        .id = all_streams ? all_streams->id + 1 : FIRST_STREAM_ID,
        .device = device,
        .queue = calloc(settings.queue_length, sizeof *stream->queue),
        .next = all_streams,
    };
    return all_streams = stream;
}

Stream *stream_of(const void *handle) {
    static Stream *default_streams[MAX_DEVICES];
    int device = use_current_device();
    LOCK_STATE;
    if (!default_streams[device]) default_streams[device] = new_stream(device);
    bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
    return is_default ? default_streams[device] : (Stream *)handle;
}

void wait_for_device(int device) {
    for (Stream *stream = all_streams; stream; stream = stream->next)
        if (stream->device == device) wait_until(stream->busy_until);
}

cudaError_t cudaDeviceSynchronize(void) {
    int device = use_current_device();
    for (Stream *stream = all_streams; stream; stream = stream->next)
        if (stream->device == device && stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported);
    wait_for_device(device);
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = (cudaStream_t)new_stream(stream_of(NULL)->device);
    return cudaSuccess;
}

/* The stand-in CUPTI takes its numbers for streams from this. */
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) { return *id = stream_of(stream)->id, CUDA_SUCCESS; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return cudaStreamCreate(stream); }

static cudaError_t refuse_to_inspect_stream(Stream *stream) {
    return stream->capture ? invalidate(stream->capture, cudaErrorStreamCaptureUnsupported) : refuse_during_capture();
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    Stream *stream = stream_of(handle);
    RETURN_IF_ERROR(refuse_to_inspect_stream(stream));
    wait_until(stream->busy_until);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Stream *stream = stream_of(handle);
    RETURN_IF_ERROR(refuse_to_inspect_stream(stream));
    return stream->busy_until > now() ? cudaErrorNotReady : cudaSuccess;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return (CUresult)cudaStreamCreate(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return (CUresult)cudaStreamSynchronize(stream); }
CUresult cuStreamQuery(CUstream stream) { return (CUresult)cudaStreamQuery(stream); }

/* A stream that waits for an event of a capture in progress joins that capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    Stream *stream = stream_of(handle);
    LOCK_STATE;
    for (Stream *other = all_streams; other; other = other->next)
        if (event->capture && other->capture == event->capture) stream->capture = event->capture;
    if (event->completes_at > stream->busy_until) stream->busy_until = event->completes_at;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){.device = stream_of(NULL)->device, .flags = flags};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    Stream *stream = stream_of(handle);
    if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
    int64_t time = now();
    event->completes_at = stream->busy_until > time ? stream->busy_until : time;
    event->capture = stream->capture;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }

static cudaError_t refuse_to_inspect_event(cudaEvent_t event) {
    return event->capture ? invalidate(event->capture, cudaErrorCapturedEvent) : refuse_during_capture();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    RETURN_IF_ERROR(refuse_to_inspect_event(event));
    return event->completes_at > now() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    RETURN_IF_ERROR(refuse_to_inspect_event(event));
    wait_until(event->completes_at);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    bool has_times = start->completes_at && end->completes_at && !((start->flags | end->flags) & cudaEventDisableTiming);
    if (!has_times || start->device != end->device) return fail(cudaErrorInvalidResourceHandle);
    RETURN_IF_ERROR(cudaEventQuery(start));
    RETURN_IF_ERROR(cudaEventQuery(end));
    *milliseconds = (end->completes_at - start->completes_at) / 1e6;
    return cudaSuccess;
}
