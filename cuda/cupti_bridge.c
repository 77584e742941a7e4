/* What CUPTI must call without the GIL, and the walk over its buffers.
 *
 * This needs neither CUDA's headers nor Python's, and links to neither: collector/stepstats/cuda/native.py loads it
 * with ctypes and passes in the foreign functions that it calls. CUPTI has one client in a process,
 * so the state is global.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* CUPTI withholds a buffer while any of its kernels runs, so small buffers deliver sooner. */
#define BUFFER_BYTES (256 * 1024)
#define MAX_KEPT_BUFFERS 1024
#define MAX_BUFFERS (16 * MAX_KEPT_BUFFERS) /* The rest is for surplus buffers that CUPTI has not handed back yet. */
#define SPARE_BUFFERS 8
#define MAX_LAUNCHES (1 << 21)
#define INITIAL_LAUNCHES 4096

enum { CUPTI_SUCCESS = 0, CUPTI_ERROR_MAX_LIMIT_REACHED = 12, CUPTI_API_ENTER = 0 };
enum { CUPTI_COPY = 1, CUPTI_MEMSET = 2, CUPTI_DRIVER = 4, CUPTI_RUNTIME = 5, CUPTI_KERNEL = 10, CUPTI_PEER_COPY = 22 };
enum { KIND_KERNEL, KIND_COPY, KIND_MEMSET }; /* DeviceKind in collector/stepstats/trace/model.py. */

/* A DEVICE_EVENTS row of the run log. Python fills in name, launch, thread and task. */
typedef struct {
    int64_t start, end, launch, bytes;
    uint64_t graph_node;
    uint32_t name, stream, thread, task, correlation, grid[3];
    uint16_t block[3];
    uint8_t kind, copy_kind;
    uint16_t device;
} __attribute__((packed)) DeviceEvent;

typedef struct {
    int64_t time;
    uint32_t correlation, thread, task, callback_id; /* callback_id is 0 if it came from an API record. */
} Launch;

/* The start of CUpti_CallbackData. */
typedef struct {
    int site;
    const void *function_name, *parameters, *return_value, *symbol_name, *context;
    uint32_t context_uid;
    uint64_t *correlation_data;
    uint32_t correlation;
} CallbackData;

typedef enum { FREE, WITH_CUPTI, ABANDONED, COMPLETED, WITH_PYTHON } BufferState;

typedef struct {
    uint8_t *data;
    size_t valid_bytes;
    int64_t requested_at;
    BufferState state;
    int is_surplus; /* It was handed out beyond the limit, so its records are only counted. */
} Buffer;

typedef int (*NextRecord)(uint8_t *, size_t, const uint8_t **); /* cuptiActivityGetNextRecord */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer buffers[MAX_BUFFERS];
static size_t buffers_used; /* No slot from here on has ever been used. */
static size_t buffer_limit;
static NextRecord next_surplus_record; /* NULL if this CUPTI may be declined a buffer. */
size_t stepstats_discarded_total;      /* The records of surplus buffers. Python reads it without the lock. */
static Launch *launches;
static size_t launch_count, launch_capacity;
size_t stepstats_launch_total; /* Python reads it without the lock, only to see whether it has moved. */
static __thread int (*finalize_at_exit)(void);
static __thread int finalize_status;
static __thread const uint32_t *graph_call_ids; /* Ends with 0. */

/* Set once, before CUPTI is given any callback. */
static int64_t epoch_offset;
static char *(*this_thread_state)(void);
static size_t context_offset;

/* `thread_state` is PyGILState_GetThisThreadState, or NULL to leave tasks unknown. */
void stepstats_initialize(int64_t epoch_offset_ns, char *(*thread_state)(void), size_t offset_of_context) {
    epoch_offset = epoch_offset_ns;
    this_thread_state = thread_state;
    context_offset = offset_of_context;
}

/* The limit is a whole number of buffers. */
void stepstats_limit_memory(size_t bytes) {
    size_t count = bytes / BUFFER_BYTES;
    count = count < 1 ? 1 : count > MAX_KEPT_BUFFERS ? MAX_KEPT_BUFFERS : count;
    pthread_mutex_lock(&lock);
    buffer_limit = count;
    pthread_mutex_unlock(&lock);
}

/* For a CUPTI that can crash when it is declined a buffer. NULL allows declining again. */
void stepstats_never_decline(NextRecord next_record) {
    pthread_mutex_lock(&lock);
    next_surplus_record = next_record;
    pthread_mutex_unlock(&lock);
}

/* The clock of collector/stepstats/clock.py. Staying close to wall time also suits whoever uses CUPTI after us. */
int64_t stepstats_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec + epoch_offset;
}

/* ---- Launches ---- */

/* Only this thread changes its own state's context pointer, so reading it needs no GIL. */
static uint32_t current_task(void) {
    char *state = this_thread_state ? this_thread_state() : NULL;
    return state ? (uint32_t)(*(uintptr_t *)(state + context_offset) >> 4) & 0x7FFFFFFF : 0;
}

size_t stepstats_launch_count(void) {
    pthread_mutex_lock(&lock);
    size_t count = launch_count;
    pthread_mutex_unlock(&lock);
    return count;
}

static int holds_graph_call(void) {
    int found = 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < launch_count; i++)
        for (const uint32_t *id = graph_call_ids; *id; id++) found |= launches[i].callback_id == *id;
    pthread_mutex_unlock(&lock);
    return found;
}

void stepstats_on_launch(void *user, int domain, uint32_t callback_id, const CallbackData *data) {
    (void)user, (void)domain;
    if (finalize_at_exit) {
        /* Another thread may have launched a graph since Python looked. */
        if (data->site != CUPTI_API_ENTER && !holds_graph_call()) finalize_status = finalize_at_exit();
        return;
    }
    if (data->site != CUPTI_API_ENTER) return;
    Launch launch = {stepstats_clock(), data->correlation, (uint32_t)(uintptr_t)pthread_self(), current_task(), callback_id};

    pthread_mutex_lock(&lock);
    if (launch_count == launch_capacity && launch_capacity < MAX_LAUNCHES) {
        size_t capacity = launch_capacity ? 2 * launch_capacity : INITIAL_LAUNCHES;
        Launch *larger = realloc(launches, capacity * sizeof *larger);
        if (larger) launches = larger, launch_capacity = capacity;
    }
    /* Without room, the kernel is still counted, as one that has no launch record. */
    if (launch_count < launch_capacity) launches[launch_count++] = launch;
    stepstats_launch_total++;
    pthread_mutex_unlock(&lock);
}

/* NVIDIA asks that cuptiFinalize be called from the callback at the exit of a driver call, so this makes one:
 * cuCtxGetCurrent, whose callback must be on. Returns CUPTI's status, or -1 if it was not called. */
int stepstats_finalize(int (*finalize)(void), int (*get_context)(void **), const uint32_t *graph_ids) {
    void *context;
    finalize_at_exit = finalize, finalize_status = -1, graph_call_ids = graph_ids;
    get_context(&context);
    finalize_at_exit = NULL;
    return finalize_status;
}

/* Moves out the oldest `count` launches. There must be that many. */
void stepstats_take_launches(Launch *out, size_t count) {
    if (!count) return;
    pthread_mutex_lock(&lock);
    memcpy(out, launches, count * sizeof *out);
    launch_count -= count;
    memmove(launches, launches + count, launch_count * sizeof *out);
    pthread_mutex_unlock(&lock);
}

/* ---- Buffers ---- */

static Buffer *buffer_in_state(BufferState state) {
    for (size_t i = 0; i < buffers_used; i++)
        if (buffers[i].state == state) return &buffers[i];
    return NULL;
}

static Buffer *buffer_at(const uint8_t *data) {
    for (size_t i = 0; i < buffers_used; i++)
        if (buffers[i].data == data && buffers[i].state != FREE) return &buffers[i];
    return NULL;
}

static size_t buffers_in_use(void) {
    size_t count = 0;
    for (size_t i = 0; i < buffers_used; i++)
        count += buffers[i].state != FREE && buffers[i].state != ABANDONED && !buffers[i].is_surplus;
    return count;
}

static void release(Buffer *buffer) {
    buffer->state = FREE;
    if (buffer - buffers >= SPARE_BUFFERS) free(buffer->data), buffer->data = NULL;
}

/* Declining makes CUPTI drop the record and count it. */
void stepstats_on_buffer_requested(uint8_t **data, size_t *size, size_t *max_records) {
    *data = NULL, *size = 0, *max_records = 0;
    pthread_mutex_lock(&lock);
    int is_surplus = buffers_in_use() >= buffer_limit;
    if (!is_surplus || next_surplus_record) {
        Buffer *buffer = buffer_in_state(FREE);
        if (!buffer && buffers_used < MAX_BUFFERS) buffer = &buffers[buffers_used++];
        if (buffer && (buffer->data || (buffer->data = malloc(BUFFER_BYTES)))) {
            memset(buffer->data, 0, sizeof(uint32_t)); /* No record has kind 0: see stepstats_delivered_until. */
            buffer->state = WITH_CUPTI, buffer->is_surplus = is_surplus;
            buffer->requested_at = stepstats_clock();
            *data = buffer->data, *size = BUFFER_BYTES;
        }
    }
    pthread_mutex_unlock(&lock);
}

/* A buffer that another profiler handed out can end up here. It is not ours to read or to free. */
void stepstats_on_buffer_completed(void *context, uint32_t stream, uint8_t *data, size_t size, size_t valid_bytes) {
    (void)context, (void)stream, (void)size;
    pthread_mutex_lock(&lock);
    Buffer *buffer = buffer_at(data);
    NextRecord next_record = buffer && buffer->is_surplus ? next_surplus_record : NULL;
    if (buffer && !next_record) buffer->state = COMPLETED, buffer->valid_bytes = valid_bytes;
    pthread_mutex_unlock(&lock);
    if (!next_record) return;

    /* CUPTI is never called under our lock, because it calls us under its own. */
    size_t count = 0;
    for (const uint8_t *record = NULL; next_record(data, valid_bytes, &record) == CUPTI_SUCCESS;) count++;
    pthread_mutex_lock(&lock);
    stepstats_discarded_total += count;
    release(buffer);
    pthread_mutex_unlock(&lock);
}

/* A record takes its place in a buffer at its launch, so all that was launched before this time has come back,
 * except for the rest of a launch that was still adding records then, as a graph's does. */
int64_t stepstats_delivered_until(void) {
    pthread_mutex_lock(&lock);
    int64_t until = stepstats_clock();
    for (size_t i = 0; i < buffers_used; i++) {
        const Buffer *buffer = &buffers[i];
        if (buffer->state == WITH_CUPTI && buffer->requested_at < until &&
            __atomic_load_n((const uint32_t *)buffer->data, __ATOMIC_RELAXED))
            until = buffer->requested_at;
    }
    pthread_mutex_unlock(&lock);
    return until;
}

/* Stop waiting for buffers that may have gone to another profiler, and return how many there are.
 * CUPTI may still write to them, so they stay. */
size_t stepstats_abandon_buffers(int64_t requested_before) {
    size_t count = 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < buffers_used; i++)
        if (buffers[i].state == WITH_CUPTI && buffers[i].requested_at < requested_before)
            buffers[i].state = ABANDONED, count++;
    pthread_mutex_unlock(&lock);
    return count;
}

/* The next completed buffer, or NULL. Give it back with stepstats_release_buffer. */
uint8_t *stepstats_take_buffer(size_t *valid_bytes) {
    uint8_t *data = NULL;
    pthread_mutex_lock(&lock);
    Buffer *buffer = buffer_in_state(COMPLETED);
    if (buffer) buffer->state = WITH_PYTHON, data = buffer->data, *valid_bytes = buffer->valid_bytes;
    pthread_mutex_unlock(&lock);
    return data;
}

void stepstats_release_buffer(uint8_t *data) {
    pthread_mutex_lock(&lock);
    Buffer *buffer = buffer_at(data);
    if (buffer) release(buffer);
    pthread_mutex_unlock(&lock);
}

/* ---- Records ----
 * The sizes of records differ between CUPTI's versions, but these offsets are the same from 12.4 to 13.5. */

#define FIELD(type, offset) (*(const type *)(record + (offset)))

static DeviceEvent read_kernel(const uint8_t *record) {
    return (DeviceEvent){
        .kind = KIND_KERNEL,
        .start = FIELD(int64_t, 16),
        .end = FIELD(int64_t, 24),
        .device = (uint16_t)FIELD(uint32_t, 40),
        .stream = FIELD(uint32_t, 48),
        .grid = {FIELD(uint32_t, 52), FIELD(uint32_t, 56), FIELD(uint32_t, 60)},
        .block = {(uint16_t)FIELD(uint32_t, 64), (uint16_t)FIELD(uint32_t, 68), (uint16_t)FIELD(uint32_t, 72)},
        .correlation = FIELD(uint32_t, 92),
        .graph_node = FIELD(uint64_t, 144),
    };
}

static DeviceEvent read_transfer(const uint8_t *record, uint32_t kind) {
    return (DeviceEvent){
        .kind = kind == CUPTI_MEMSET ? KIND_MEMSET : KIND_COPY,
        .copy_kind = kind == CUPTI_MEMSET ? 0 : FIELD(uint8_t, 4),
        .bytes = FIELD(int64_t, 8),
        .start = FIELD(int64_t, 16),
        .end = FIELD(int64_t, 24),
        .device = (uint16_t)FIELD(uint32_t, 32),
        .stream = FIELD(uint32_t, 40),
        .correlation = FIELD(uint32_t, kind == CUPTI_PEER_COPY ? 60 : 44),
        .graph_node = FIELD(uint64_t, kind == CUPTI_PEER_COPY ? 72 : 64),
    };
}

/* Only these copies have a name. It is the one that PyTorch's traces give them. */
static const char *pageable_copy_name(const uint8_t *record) {
    enum { PAGEABLE = 1, DEVICE = 3 }; /* CUpti_ActivityMemoryKind */
    uint8_t source = FIELD(uint8_t, 5), destination = FIELD(uint8_t, 6);
    if (source == PAGEABLE && destination == DEVICE) return "Memcpy HtoD (Pageable -> Device)";
    return source == DEVICE && destination == PAGEABLE ? "Memcpy DtoH (Device -> Pageable)" : NULL;
}

/* Decodes a buffer with cuptiActivityGetNextRecord. `name_pointers` runs parallel to `events`. Each output has
 * room for `capacity` rows, and `counts` receives how many events and launches were written.
 * Returns 0 if the whole buffer was read, and else CUPTI's error. */
int stepstats_walk(NextRecord next_record, uint8_t *data, size_t valid_bytes, DeviceEvent *events,
                   uint64_t *name_pointers, Launch *calls, size_t capacity, size_t counts[2]) {
    const uint8_t *record = NULL;
    size_t event_count = 0, call_count = 0;
    int status;
    while ((status = next_record(data, valid_bytes, &record)) == CUPTI_SUCCESS) {
        if (event_count == capacity || call_count == capacity) {
            status = -1;
            break;
        }
        uint32_t kind = FIELD(uint32_t, 0);
        if (kind == CUPTI_KERNEL) {
            name_pointers[event_count] = FIELD(uint64_t, 104);
            events[event_count++] = read_kernel(record);
        } else if (kind == CUPTI_COPY || kind == CUPTI_MEMSET || kind == CUPTI_PEER_COPY) {
            name_pointers[event_count] = kind == CUPTI_COPY ? (uintptr_t)pageable_copy_name(record) : 0;
            events[event_count++] = read_transfer(record, kind);
        } else if (kind == CUPTI_DRIVER || kind == CUPTI_RUNTIME) {
            calls[call_count++] =
                (Launch){.time = FIELD(int64_t, 8), .thread = FIELD(uint32_t, 28), .correlation = FIELD(uint32_t, 32)};
        }
    }
    counts[0] = event_count, counts[1] = call_count;
    return status == CUPTI_ERROR_MAX_LIMIT_REACHED ? 0 : status;
}
