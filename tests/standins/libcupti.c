/* A stand-in for libcupti that behaves as the real one was seen to on an H100:
 *  - each thread fills its own buffer, and a record takes its place there at the launch;
 *  - a plain flush withholds a buffer while any of its records is unfinished, and a forced one zeroes their times;
 *  - buffers go to whoever registered callbacks last, and there is one subscriber;
 *  - switching on single API calls does nothing unless their whole kind is enabled;
 *  - cuptiFinalize is fatal once a graph has been traced, and here also outside NVIDIA's protocol.
 * It also does what the headers only allow: it keeps an empty buffer until a forced flush, and after cuptiFinalize,
 * which needs the GIL to be free, it counts correlations from the start.
 * Like CUPTI's own thread, it hands back a full buffer without a flush once its records have finished.
 *
 * It has the known faults of each version. The first always strikes. The others need conditions that are slow to
 * bring about, or are not published, so standin_provoke() supplies those:
 *  - before API version 27 (CUDA 12.9), it crashes when it is declined a buffer (Kineto's CuptiActivityApi.cpp);
 *  - CORRUPT_AFTER_NEW_CLOCK: when the clock has been registered k more times, with idle time in between, the first k
 *    kernels of a session have times from another clock (pytorch/pytorch#192021, which names no version with a fix);
 *  - WRONG_GRAPH_CORRELATION: before 13.1 Update 1, a graph's kernels do not carry their launch's id in sessions after
 *    the first (NVIDIA's release notes for that version);
 *  - OUT_OF_DEVICE_BUFFERS: in any version, kernels come without times when CUPTI lacks device memory for them
 *    (cupti_activity.h, at cuptiActivityGetNextRecord; parca-dev/parcagpu#23 saw it in a long run of graphs).
 * Tests play the driver through the standin_* functions. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { COPY = 1, MEMSET = 2, DRIVER = 4, RUNTIME = 5, KERNEL = 10, MARKER = 12, PEER_COPY = 22, KINDS = 64 };
enum { IDS = 900, MAX_BUFFERS = 16384 };
enum { CORRUPT_AFTER_NEW_CLOCK = 1, WRONG_GRAPH_CORRELATION = 2, OUT_OF_DEVICE_BUFFERS = 4 };

typedef struct {
    int site;
    const void *function_name, *parameters, *return_value, *symbol_name, *context;
    uint32_t context_uid;
    uint64_t *correlation_data;
    uint32_t correlation;
} CallbackData;

typedef struct {
    uint8_t *data;
    size_t size, used;
    pthread_t thread;
    int is_full;
    int64_t finishes_at, clock_offset;
} Buffer;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct {
    uint32_t version, correlation;
    size_t record_size[KINDS], dropped, forced_flushes, calls, buffer_count;
    char enabled[KINDS], callback_on[IDS], api_off[3][IDS], failing[64];
    int failure, has_traced_graph, finalized, has_system_thread_ids;
    void (*subscriber)(void *, int, uint32_t, const CallbackData *);
    void (*request)(uint8_t **, size_t *, size_t *);
    void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
    int64_t (*clock)(void);
    int ticks_per_ns, provoked, sessions, clock_registrations, kernels_to_corrupt, skew;
    size_t buffer_bytes; /* If not 0, no more of a new buffer is used. */
    Buffer buffers[MAX_BUFFERS];
} state;

static __thread int is_in_exit_callback;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

#define ENTER \
    state.calls++; \
    if (state.failure && !strcmp(state.failing, __func__)) return state.failure
#define AT(type, record, offset) (*(type *)((record) + (offset)))

static int is_device_record(const uint8_t *record) {
    uint32_t kind = AT(uint32_t, record, 0);
    return kind == KERNEL || kind == COPY || kind == MEMSET || kind == PEER_COPY;
}

/* The least delayed of several readings, kept until the clock is replaced, so that records stay in step. */
static int64_t clock_offset(void) {
    static int64_t (*measured)(void), offset;
    if (!state.clock) return 0;
    if (measured != state.clock) {
        measured = state.clock, offset = INT64_MAX;
        for (int i = 0; i < 50; i++) {
            int64_t before = now(), difference = state.clock() - before;
            if (difference < offset) offset = difference;
        }
    }
    return offset;
}

static void hand_back_full_buffers(void) {
    size_t kept = 0;
    for (size_t i = 0; i < state.buffer_count; i++) {
        Buffer buffer = state.buffers[i];
        if (buffer.is_full && buffer.finishes_at <= now()) state.complete(NULL, 0, buffer.data, buffer.size, buffer.used);
        else state.buffers[kept++] = buffer;
    }
    state.buffer_count = kept;
}

static void append(const uint8_t *record, int64_t finishes_at) {
    size_t size = state.record_size[AT(uint32_t, record, 0)], ignored;
    Buffer *buffer = NULL;
    for (size_t i = 0; i < state.buffer_count; i++)
        if (pthread_equal(state.buffers[i].thread, pthread_self()) && !state.buffers[i].is_full) buffer = &state.buffers[i];
    if (buffer && buffer->used + size > buffer->size) buffer->is_full = 1, buffer = NULL, hand_back_full_buffers();
    if (!buffer) {
        Buffer fresh = {.thread = pthread_self(), .clock_offset = clock_offset()};
        if (state.request) state.request(&fresh.data, &fresh.size, &ignored);
        if (state.buffer_bytes) fresh.size = state.buffer_bytes;
        if (!fresh.data) {
            if (state.request && state.version < 27) abort();
            state.dropped++;
            return;
        }
        *(buffer = &state.buffers[state.buffer_count++]) = fresh;
    }
    uint8_t *slot = buffer->data + buffer->used;
    memcpy(slot + 4, record + 4, size - 4);
    __atomic_store_n((uint32_t *)slot, AT(uint32_t, record, 0), __ATOMIC_RELAXED); /* The C library looks at it. */
    size_t times = is_device_record(slot) ? 16 : 8;
    for (size_t offset = times; offset <= times + 8; offset += 8)
        if (AT(int64_t, slot, offset)) AT(int64_t, slot, offset) = AT(int64_t, slot, offset) * state.ticks_per_ns + buffer->clock_offset;
    buffer->used += size;
    if (finishes_at > buffer->finishes_at) buffer->finishes_at = finishes_at;
}

static void call_subscriber(int site, uint32_t id, uint32_t correlation) {
    CallbackData data = {.site = site, .correlation = correlation};
    is_in_exit_callback = site;
    if (state.subscriber && state.callback_on[id]) state.subscriber(NULL, 1, id, &data);
    is_in_exit_callback = 0;
}

/* A driver call that starts nothing. */
void standin_call(uint32_t id) { call_subscriber(0, id, 0), call_subscriber(1, id, 0); }

static void add_known_faults(uint32_t id, uint8_t *kernel) {
    if (state.provoked & CORRUPT_AFTER_NEW_CLOCK && state.kernels_to_corrupt-- > 0)
        AT(int64_t, kernel, 16) += INT64_C(100000000000000), AT(int64_t, kernel, 24) += INT64_C(100000000000000);
    if (state.provoked & WRONG_GRAPH_CORRELATION && state.version < 130101 && id == 514 && state.sessions > 1)
        AT(uint32_t, kernel, 92)++;
    if (state.provoked & OUT_OF_DEVICE_BUFFERS) memset(kernel + 16, 0, 16);
}

static void launch(uint32_t id, const uint8_t *records, size_t count, int may_start_early) {
    pthread_mutex_lock(&lock);
    uint32_t correlation = state.correlation += 7;
    int64_t called_at = now();
    state.has_traced_graph |= id == 514 && state.enabled[KERNEL];
    call_subscriber(0, id, correlation);
    int64_t first_start = count ? AT(int64_t, records, 16) : 0;
    int64_t delay = !may_start_early && first_start && first_start < now() ? now() - first_start : 0;
    if (first_start) delay += state.skew;
    for (uint8_t record[256]; count--;) {
        uint32_t kind = AT(uint32_t, records, 0);
        memcpy(record, records, state.record_size[kind]);
        records += state.record_size[kind];
        AT(uint32_t, record, kind == KERNEL ? 92 : kind == PEER_COPY ? 60 : 44) = correlation;
        if (!state.enabled[kind]) continue;
        int64_t finishes_at = AT(int64_t, record, 24);
        AT(int64_t, record, 16) += delay, AT(int64_t, record, 24) += delay;
        if (kind == KERNEL) add_known_faults(id, record);
        append(record, finishes_at);
    }
    if (state.enabled[DRIVER] && !state.api_off[1][id]) {
        uint64_t thread = state.has_system_thread_ids ? (uint64_t)gettid() : (uint64_t)pthread_self();
        uint64_t call[5] = {DRIVER | (uint64_t)id << 32, called_at, now(), thread << 32, correlation};
        append((uint8_t *)call, 0);
    }
    call_subscriber(1, id, correlation);
    pthread_mutex_unlock(&lock);
}

/* One driver call that starts `count` records, laid end to end, whose times are CLOCK_MONOTONIC. If the caller was
 * held up after it chose those times, they are moved to start after the call, but still come back when they were due. */
void standin_launch(uint32_t id, const uint8_t *records, size_t count) { launch(id, records, count, 0); }
void standin_launch_with_exact_times(uint32_t id, const uint8_t *records, size_t count) { launch(id, records, count, 1); }

/* `count` calls that each start one kernel, which has finished by the time the call returns. */
void standin_launch_each(uint32_t id, uint8_t *records, size_t count) {
    for (; count--; records += state.record_size[KERNEL]) {
        AT(int64_t, records, 16) = now() - 2000, AT(int64_t, records, 24) = AT(int64_t, records, 16) + 1000;
        standin_launch(id, records, 1);
    }
}

void standin_request_buffer(void) {
    size_t ignored;
    Buffer *buffer = &state.buffers[state.buffer_count++];
    *buffer = (Buffer){.thread = pthread_self(), .clock_offset = clock_offset()};
    state.request(&buffer->data, &buffer->size, &ignored);
}

void standin_reset(uint32_t version, size_t kernel_size, size_t copy_size, size_t memset_size) {
    memset(&state, 0, sizeof state);
    state.version = version, state.ticks_per_ns = 1;
    state.record_size[KERNEL] = kernel_size, state.record_size[COPY] = copy_size, state.record_size[MEMSET] = memset_size;
    state.record_size[DRIVER] = state.record_size[RUNTIME] = 40, state.record_size[MARKER] = 56, state.record_size[PEER_COPY] = 96;
}

void standin_fail(const char *function, int status) { snprintf(state.failing, sizeof state.failing, "%s", function), state.failure = status; }
void standin_set_correlation(uint32_t value) { state.correlation = value; }
void standin_use_cycle_counter(void) { state.clock = NULL, state.ticks_per_ns = 2; } /* As torch.profiler leaves it. */
void standin_provoke(int faults) { state.provoked = faults; }
void standin_set_skew(int nanoseconds) { state.skew = nanoseconds; } /* Of the GPU's clock from the host's. */
void standin_limit_buffers(size_t bytes) { state.buffer_bytes = bytes; }
int standin_clock_registrations(void) { return state.clock_registrations; }
size_t standin_forced_flushes(void) { return state.forced_flushes; }
size_t standin_calls(void) { return state.calls; }
size_t standin_buffers_held(void) { return state.buffer_count; }
int standin_finalized(void) { return state.finalized; }
int standin_has_subscriber(void) { return state.subscriber != NULL; }
int standin_is_recording(void) { return memchr(state.enabled, 1, KINDS) != NULL; }

int cuptiGetVersion(uint32_t *version) { ENTER; return *version = state.version, 0; }
int cuptiGetResultString(int status, const char **text) { return *text = status == 35 ? "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES" : "CUPTI_ERROR", 0; }

int cuptiGetCallbackName(int domain, uint32_t id, const char **name) {
    if (id >= IDS) return 1;
    if (domain == 2) return *name = id == 211 ? "cudaLaunchKernel_v7000" : "cudaGetDevice_v3020", 0;
    switch (id) {
    case 216: return *name = "cuMemsetD8Async", 0;
    case 306: return *name = "cuMemcpyAsync", 0;
    case 307: return *name = "cuLaunchKernel", 0;
    case 514: return *name = "cuGraphLaunch", 0;
    case 527: return *name = "cuLaunchHostFunc", 0;
    case 304: return *name = "cuCtxGetCurrent", 0;
    case 519: return *name = "cuStreamEndCapture", 0;
    case 539: return *name = "cuStreamBeginCapture_v2", 0;
    /* The real library has about a hundred calls that start work. */
    default: return *name = id > 800 ? "cuMemcpy2D" : "cuCtxGetDevice", 0;
    }
}

int cuptiSubscribe(void **handle, void *callback, void *user) {
    ENTER;
    if (state.subscriber) return 39;
    return state.subscriber = callback, *handle = &state, 0;
}

int cuptiUnsubscribe(void *handle) {
    ENTER;
    if (handle != &state) return 1;
    pthread_mutex_lock(&lock);
    state.subscriber = NULL, memset(state.callback_on, 0, IDS);
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuptiEnableCallback(uint32_t on, void *handle, int domain, uint32_t id) {
    ENTER;
    if (handle != &state || id >= IDS) return 1;
    if (domain == 1) state.callback_on[id] = on;
    return 0;
}

int cuptiActivityRegisterTimestampCallback(void *clock) {
    ENTER;
    state.kernels_to_corrupt = state.clock_registrations++;
    return state.clock = clock, state.ticks_per_ns = 1, 0;
}

int cuptiGetTimestamp(int64_t *time) { ENTER; return *time = state.clock ? state.clock() : now() * state.ticks_per_ns, 0; }

/* The null GPU knows its streams' numbers. Those of cupy.py are in their handles. */
int cuptiGetStreamIdEx(void *context, void *stream, uint8_t is_per_thread, uint32_t *id) {
    ENTER;
    int (*ask_driver)(void *, unsigned long long *) = dlsym(RTLD_DEFAULT, "cuStreamGetId");
    unsigned long long number = stream ? (uintptr_t)stream >> 8 : 7;
    if (ask_driver) ask_driver(stream, &number);
    return *id = number, 0;
}

int cuptiActivityRegisterCallbacks(void *request, void *complete) { ENTER; return state.request = request, state.complete = complete, 0; }
int cuptiActivityDisable(int kind) { ENTER; return state.enabled[kind] = 0, 0; }
int cuptiActivityEnableDriverApi(uint32_t id, uint8_t on) { ENTER; return state.api_off[1][id] = !on, 0; }
int cuptiActivityEnableRuntimeApi(uint32_t id, uint8_t on) { ENTER; return state.api_off[2][id] = !on, 0; }

int cuptiGetThreadIdType(int *type) { ENTER; return *type = state.has_system_thread_ids, 0; }
int cuptiSetThreadIdType(int type) { ENTER; return state.has_system_thread_ids = type, 0; }

int cuptiFinalize(void) {
    ENTER;
    int (*has_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    if (has_gil && has_gil()) return 999;
    pthread_mutex_lock(&lock);
    if (state.has_traced_graph || !is_in_exit_callback || state.buffer_count) abort();
    state.subscriber = NULL, state.request = NULL, state.complete = NULL, state.clock = NULL;
    memset(state.callback_on, 0, IDS), memset(state.enabled, 0, KINDS);
    state.correlation = 0, state.finalized++;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuptiActivityEnable(int kind) {
    ENTER;
    state.sessions += kind == KERNEL;
    if (kind == DRIVER || kind == RUNTIME) memset(state.api_off[kind - 3], 0, IDS);
    return state.enabled[kind] = 1, 0;
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *dropped) {
    ENTER;
    return *dropped = state.dropped, state.dropped = 0, 0;
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, uint8_t **record) {
    uint8_t *next = *record ? *record + state.record_size[AT(uint32_t, *record, 0)] : buffer;
    if (next >= buffer + valid) return 12;
    if (AT(uint32_t, next, 0) >= KINDS || !state.record_size[AT(uint32_t, next, 0)]) return 21;
    return *record = next, 0;
}

int cuptiActivityFlushAll(uint32_t forced) {
    ENTER;
    if (!state.complete) return 7;
    pthread_mutex_lock(&lock);
    state.forced_flushes += forced;
    size_t kept = 0;
    for (size_t i = 0; i < state.buffer_count; i++) {
        Buffer buffer = state.buffers[i];
        if (buffer.finishes_at > now() || !buffer.used) {
            if (!forced) {
                state.buffers[kept++] = buffer;
                continue;
            }
            for (uint8_t *record = NULL; !cuptiActivityGetNextRecord(buffer.data, buffer.used, &record);)
                if (is_device_record(record) && AT(int64_t, record, 24) - buffer.clock_offset > now()) memset(record + 16, 0, 16);
        }
        state.complete(NULL, 0, buffer.data, buffer.size, buffer.used);
    }
    state.buffer_count = kept;
    pthread_mutex_unlock(&lock);
    return 0;
}
