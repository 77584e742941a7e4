/* Drives the C library from many threads, for the sanitizers, and checks that no launch or record goes missing. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#ifdef NO_LOCKS
#define pthread_mutex_lock(lock) (void)(lock)
#define pthread_mutex_unlock(lock) (void)(lock)
#endif
#ifdef SHORT_BUFFERS
#define malloc(size) malloc((size) / 2)
#endif
#include "cupti_bridge.c"

enum { LAUNCHERS = 3, LAUNCHES = 10000, KERNEL_BYTES = 216, LAUNCH_KERNEL = 307, GET_CONTEXT = 304 };
enum { CAPACITY = BUFFER_BYTES / 40 + 1 };

void standin_reset(uint32_t, size_t, size_t, size_t), standin_launch(uint32_t, const void *, size_t);
void standin_call(uint32_t), standin_report_calls(void (*)(uint32_t)), standin_set_initialized(int);
int cuCtxGetCurrent(void **), cuptiFinalize(void), cuptiSubscribe(void **, void *, void *);
int cuptiEnableCallback(uint32_t, void *, int, uint32_t), cuptiActivityEnable(int), cuptiActivityFlushAll(uint32_t);
int cuptiActivityRegisterCallbacks(void *, void *), cuptiActivityRegisterTimestampCallback(void *);
int cuptiActivityGetNextRecord(uint8_t *, size_t, const uint8_t **);
int cuptiActivityGetNumDroppedRecords(void *, uint32_t, size_t *);

static int launchers_at_work;
static size_t taken_launches, taken_records;

static int is_launching(void) { return __atomic_load_n(&launchers_at_work, __ATOMIC_RELAXED); }

static void *launch(void *unused) {
    const uint32_t kinds[] = {CUPTI_KERNEL, CUPTI_COPY, CUPTI_MEMSET, CUPTI_PEER_COPY};
    for (int i = 0; i < LAUNCHES; i++) {
        uint32_t record[KERNEL_BYTES / 4] = {kinds[i % 4]};
        standin_launch(LAUNCH_KERNEL, record, 1);
        /* The stand-in's own lock puts its callbacks in order, as the real CUPTI does not. */
        stepstats_on_launch(NULL, 1, LAUNCH_KERNEL, &(CallbackData){0});
    }
    __atomic_fetch_sub(&launchers_at_work, 1, __ATOMIC_RELAXED);
    return unused;
}

/* CUPTI's own thread. */
static void *deliver(void *unused) {
    while (is_launching()) {
        uint8_t *data, foreign[8];
        size_t size, max_records;
        stepstats_on_buffer_requested(&data, &size, &max_records);
        if (data) data[size - 1] = 0;
        stepstats_on_buffer_completed(NULL, 0, foreign, sizeof foreign, sizeof foreign);
        stepstats_on_buffer_completed(NULL, 0, data, size, 0);
        sched_yield();
    }
    return unused;
}

/* What collector/stepstats/cuda/tracer.py does. */
static void collect(void) {
    static DeviceEvent events[CAPACITY];
    static uint64_t names[CAPACITY];
    static Launch calls[CAPACITY];
    assert(!cuptiActivityFlushAll(0) && stepstats_delivered_until() > 0);
    size_t size, counts[2];
    for (uint8_t *data; (data = stepstats_take_buffer(&size)); stepstats_release_buffer(data)) {
        DeviceEvent event;
        uint64_t name;
        Launch call;
        stepstats_walk(cuptiActivityGetNextRecord, data, size, &event, &name, &call, 1, counts);
        assert(!stepstats_walk(cuptiActivityGetNextRecord, data, size, events, names, calls, size / 40 + 1, counts));
        taken_records += counts[0] + counts[1];
    }
    size_t count = stepstats_launch_count();
    Launch *taken = calloc(count, sizeof *taken);
    stepstats_take_launches(taken, count);
    taken_launches += count;
    free(taken);
}

static void session(size_t buffer_count) {
    void *subscriber;
    pthread_t threads[LAUNCHERS + 1];
    standin_reset(130001, KERNEL_BYTES, 96, 88);
    stepstats_limit_memory(buffer_count * BUFFER_BYTES);
    cuptiSubscribe(&subscriber, stepstats_on_launch, NULL);
    cuptiEnableCallback(1, subscriber, 1, LAUNCH_KERNEL);
    cuptiActivityRegisterTimestampCallback(stepstats_clock);
    cuptiActivityRegisterCallbacks(stepstats_on_buffer_requested, stepstats_on_buffer_completed);
    for (int kind = 1; kind <= CUPTI_PEER_COPY; kind++) cuptiActivityEnable(kind);

    launchers_at_work = LAUNCHERS, taken_launches = taken_records = 0;
    for (int i = 0; i <= LAUNCHERS; i++) assert(!pthread_create(&threads[i], NULL, i ? launch : deliver, NULL));
    for (int round = 0; is_launching(); round++) {
        collect();
        if (round % 16 == 0) stepstats_abandon_buffers(stepstats_clock());
        nanosleep(&(struct timespec){.tv_nsec = round % 8 * 200000}, NULL);
    }
    for (int i = 0; i <= LAUNCHERS; i++) pthread_join(threads[i], NULL);
    collect();

    size_t dropped;
    cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped);
    assert(taken_launches == 2 * LAUNCHERS * LAUNCHES && taken_records + dropped == 2 * LAUNCHERS * LAUNCHES);
    assert(!buffers_in_use() && !buffer_in_state(ABANDONED));
    cuptiEnableCallback(1, subscriber, 1, GET_CONTEXT);
    stepstats_on_launch(NULL, 1, LAUNCH_KERNEL, &(CallbackData){0});
    assert(stepstats_finalize(cuptiFinalize, cuCtxGetCurrent, (uint32_t[]){514, LAUNCH_KERNEL, 0}) == -1);
    assert(stepstats_finalize(cuptiFinalize, cuCtxGetCurrent, (uint32_t[]){514, 0}) == 0);
    stepstats_take_launches(&(Launch){0}, 1);
}

int main(void) {
    standin_set_initialized(1);
    standin_report_calls(standin_call);
    stepstats_initialize(0, NULL, 0);
    session(2);
    session(64);

    for (int i = 0; i < MAX_LAUNCHES + 5; i++) stepstats_on_launch(NULL, 1, LAUNCH_KERNEL, &(CallbackData){0});
    assert(stepstats_launch_count() == MAX_LAUNCHES);
}
