/* A driver that runs spinning kernels, in front of the stand-in driver and CUPTI. It is also loaded as CUPTI.
 * The environment variable FAULT names the one way in which it misbehaves. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { KERNEL = 10, RECORD_BYTES = 216, MAX_NODES = 4, MAX_STREAMS = 8, FIRST_STREAM = 13 };
enum { LAUNCH_KERNEL = 307, LAUNCH_GRAPH = 514, BEGIN_CAPTURE = 539, UNWATCHED_CALL = 100 };
enum { MULTIPLE_SUBSCRIBERS = 39, NO_DEVICE = 100, NOT_READY = 600, DRIVER_MISMATCH = 803, CAPTURE_INVALIDATED = 901 };

enum { LAUNCH_NS = 30000000 }; /* So long that a launch is reported before its kernel starts, even on a busy machine. */

typedef struct { int64_t lengths[MAX_NODES]; int count; } Graph;
typedef struct { int64_t busy_until; Graph *capture; } Stream;

void standin_reset(uint32_t, size_t, size_t, size_t), standin_set_initialized(int), standin_call(uint32_t);
void standin_launch(uint32_t, const uint8_t *, size_t);
int cuptiActivityFlushAll(uint32_t);

static Stream streams[MAX_STREAMS]; /* The first is the default stream. */
static int stream_count = 1, is_capturing, is_capture_spoilt;

#define BELOW(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))
#define AT(type, offset) (*(type *)(records[i] + (offset)))

static int has(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

__attribute__((constructor)) static void start(void) { standin_reset(has("old_cupti") ? 26 : 130001, RECORD_BYTES, 96, 88); }

static Stream *or_default(Stream *stream) { return stream ?: streams; }
static uint32_t number_of(Stream *stream) { return FIRST_STREAM + (uint32_t)(or_default(stream) - streams); }

static void run(Stream *stream, uint32_t call, const int64_t *lengths, int count) {
    uint8_t records[MAX_NODES][RECORD_BYTES] = {0};
    int64_t earliest = now() + LAUNCH_NS, time = stream->busy_until > earliest ? stream->busy_until : earliest;
    for (int i = 0; i < count; i++) {
        AT(uint32_t, 0) = KERNEL, AT(int64_t, 16) = time;
        AT(int64_t, 24) = stream->busy_until = time += lengths[i] * (has("double_lengths") ? 2 : 1) + 1;
        AT(uint32_t, 48) = has("one_stream") ? FIRST_STREAM : number_of(stream);
        AT(const char *, 104) = "stepstats_spin_kernel";
        AT(uint64_t, 144) = call == LAUNCH_GRAPH ? UINT64_C(2) << 32 | i : 0;
    }
    if (call == LAUNCH_GRAPH && has("graph_has_other_ids")) standin_launch(call, NULL, 0), call = UNWATCHED_CALL;
    standin_launch(call, records[0], call == LAUNCH_GRAPH && has("graph_loses_a_kernel") ? count - 1 : count);
}

/* The driver */

int cuInit(unsigned flags) { return standin_set_initialized(1), has("no_device") ? NO_DEVICE : has("broken_driver") ? DRIVER_MISMATCH : 0; }
int cuGetErrorName(int status, const char **name) { return *name = "CUDA_ERROR", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = streams, 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleLoadData(void **module, const char *code) { return *module = streams, 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return *function = streams, 0; }
int cuStreamCreate(Stream **stream, unsigned flags) { return *stream = &streams[stream_count++], 0; }
int cuStreamQuery(Stream *stream) { return or_default(stream)->busy_until > now() ? NOT_READY : 0; }
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) { return *executable = graph, 0; }
int cuGraphLaunch(Graph *graph, Stream *stream) { return run(stream, LAUNCH_GRAPH, graph->lengths, graph->count), 0; }

int cuStreamSynchronize(Stream *stream) {
    while (cuStreamQuery(stream)) usleep(200);
    return 0;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    standin_call(BEGIN_CAPTURE);
    return stream->capture = calloc(1, sizeof(Graph)), is_capturing = 1, 0;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    *graph = stream->capture, stream->capture = NULL, is_capturing = 0;
    return is_capture_spoilt ? CAPTURE_INVALIDATED : 0;
}

int cuLaunchKernel(void *function, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f,
                   unsigned shared, Stream *stream, int64_t **arguments, void **extra) {
    stream = or_default(stream);
    if (!stream->capture) return run(stream, LAUNCH_KERNEL, arguments[0], 1), 0;
    stream->capture->lengths[stream->capture->count++] = *arguments[0];
    return standin_launch(LAUNCH_KERNEL, NULL, 0), 0;
}

/* CUPTI */

int cuptiSubscribe(void **handle, void *callback, void *user) {
    static int count;
    if (has("one_subscription") && count++) return MULTIPLE_SUBSCRIBERS;
    if (has("crash") && !count++) fprintf(stderr, "%s\n", getenv("LAST_WORDS") ?: ""), raise(SIGSEGV);
    if (has("hang") && !count++) { /* With a child, whose id goes into the file that PID_FILE names. */
        pid_t child = fork();
        FILE *file = child ? fopen(getenv("PID_FILE"), "w") : NULL;
        if (file) fprintf(file, "%d", child), fclose(file);
        for (int64_t end = now() + INT64_C(120000000000); now() < end;) sleep(1);
        _exit(1);
    }
    return BELOW(cuptiSubscribe)(handle, callback, user);
}

int cuptiGetStreamIdEx(void *context, Stream *stream, uint8_t is_per_thread, uint32_t *id) { return *id = number_of(stream), 0; }
int cuptiGetTimestamp(int64_t *time) { return has("tells_no_time") ?: has("tells_ticks") ? *time = 3 * now(), 0 : BELOW(cuptiGetTimestamp)(time); }

int cuptiActivityEnable(int kind) { return has("no_launch_records") && (kind == 4 || kind == 5) ? 0 : BELOW(cuptiActivityEnable)(kind); }

int cuptiActivityDisable(int kind) {
    if (has("disabling_loses_running_kernels")) BELOW(cuptiActivityFlushAll)(1);
    return BELOW(cuptiActivityDisable)(kind);
}

int cuptiActivityFlushAll(uint32_t forced) {
    is_capture_spoilt |= is_capturing && has("flushing_spoils_captures");
    for (int i = 0; i < stream_count && has("flushing_waits"); i++) cuStreamSynchronize(&streams[i]);
    return BELOW(cuptiActivityFlushAll)(forced);
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *dropped) {
    int status = BELOW(cuptiActivityGetNumDroppedRecords)(context, stream, dropped);
    return *dropped /= has("miscounts_drops") ? 2 : 1, status;
}
