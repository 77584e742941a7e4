/* Tells the stand-in CUPTI about each call and its work, in the layouts of NVIDIA's own header. */
#include "nullgpu.h"

#include <cupti_version.h>

static void (*standin_launch)(uint32_t call, const void *records, size_t count);
static void (*standin_call)(uint32_t call);

__attribute__((constructor)) static void connect_to_cupti(void) {
    void (*reset)(uint32_t, size_t, size_t, size_t) = dlsym(RTLD_DEFAULT, "standin_reset");
    if (!reset) return;
    reset(CUPTI_API_VERSION, sizeof(CUpti_ActivityKernel10), sizeof(CUpti_ActivityMemcpy6), sizeof(CUpti_ActivityMemset4));
    standin_launch = dlsym(RTLD_DEFAULT, "standin_launch");
    standin_call = dlsym(RTLD_DEFAULT, "standin_call");
}

void report_launch(CUpti_driver_api_trace_cbid call, const void *records, size_t count) {
    if (standin_launch) standin_launch(call, records, count);
}

void report_call(CUpti_driver_api_trace_cbid call) {
    if (standin_call) standin_call(call);
}

/* Returns the size of the record. `graph_id` is 0 outside a graph. */
size_t write_record(void *to, const Work *work, const Stream *stream, int64_t start, uint32_t graph_id, size_t node) {
    uint64_t node_id = graph_id ? (uint64_t)graph_id << 32 | node : 0;
#define COMMON_FIELDS \
    .kind = work->kind, .start = start, .end = start + work->duration, .deviceId = stream->device, \
    .contextId = stream->device + 1, .streamId = stream->id, .graphId = graph_id, .graphNodeId = node_id
    switch (work->kind) {
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        *(CUpti_ActivityMemcpy6 *)to = (CUpti_ActivityMemcpy6){
            COMMON_FIELDS, .bytes = work->bytes, .copyKind = work->direction, .srcKind = work->source, .dstKind = work->destination};
        return sizeof(CUpti_ActivityMemcpy6);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        *(CUpti_ActivityMemset4 *)to = (CUpti_ActivityMemset4){COMMON_FIELDS, .bytes = work->bytes, .memoryKind = work->destination};
        return sizeof(CUpti_ActivityMemset4);
    default:
        *(CUpti_ActivityKernel10 *)to = (CUpti_ActivityKernel10){COMMON_FIELDS, .name = work->name};
        return sizeof(CUpti_ActivityKernel10);
    }
}
