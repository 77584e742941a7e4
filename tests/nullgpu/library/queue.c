/* Gives work its turn on a stream. */
#include "nullgpu.h"

enum { LAUNCH_LATENCY_NS = 5000 };

int64_t nullgpu_kernels_launched, nullgpu_busy_ns;

/* Captures the work or runs it. An empty copy or memset is a call to CUDA, but it makes no node and no record. */
cudaError_t submit(Stream *stream, CUpti_driver_api_trace_cbid call, Work work) {
    RETURN_IF_ERROR(refuse_after_fork("a launch"));
    bool is_empty = work.kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && !work.bytes;
    if (is_empty || stream->capture) {
        report_launch(call, NULL, 0);
        return is_empty ? cudaSuccess : add_to_capture(stream->capture, work);
    }
    run(stream, call, &work, 1, 0);
    return cudaSuccess;
}

static void schedule(Stream *stream, const Work *work, size_t count, uint32_t graph_id, uint8_t *records) {
    LOCK_STATE;
    int64_t time = now() + LAUNCH_LATENCY_NS;
    if (time < stream->busy_until) time = stream->busy_until;
    for (size_t i = 0; i < count; i++) {
        records += write_record(records, &work[i], stream, time, graph_id, i);
        time += work[i].duration;
        nullgpu_busy_ns += work[i].duration;
        nullgpu_kernels_launched += work[i].kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    }
    stream->busy_until = stream->queue[stream->launch_count++ % settings.queue_length] = time;
}

/* One launch. It blocks while the stream's queue is full. */
void run(Stream *stream, CUpti_driver_api_trace_cbid call, const Work *work, size_t count, uint32_t graph_id) {
    wait_until(stream->queue[stream->launch_count % settings.queue_length]);
    uint8_t *records = malloc(count * MAX_RECORD_SIZE);
    schedule(stream, work, count, graph_id, records);
    report_launch(call, records, count);
    free(records);
}
