/* The settings, the clock, errors and forks. */
#include "nullgpu.h"

#include <time.h>

enum { NS_PER_SECOND = 1000000000 };

Settings nullgpu_settings;
pthread_mutex_t state_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static __thread cudaError_t last_error;
static bool is_forked_from_cuda;

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

void wait_until(int64_t time) {
    struct timespec until = {time / NS_PER_SECOND, time % NS_PER_SECOND};
    while (now() < time) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

/* As in CUDA, an error stays until it is fetched, so PyTorch raises an ignored one after its next launch. */
cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    default: return "an error of the null GPU";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

/* A child cannot use its parent's CUDA. Destructors ignore errors, so the call is also printed for a test to see. */
cudaError_t refuse_after_fork(const char *function) {
    if (!is_forked_from_cuda) return cudaSuccess;
    fprintf(stderr, "null GPU: %s was called in a forked child\n", function);
    return fail(cudaErrorInitializationError);
}

static void after_fork(void) {
    is_forked_from_cuda = all_streams != NULL;
    state_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

#define SETTING(name) (getenv("NULLGPU_" #name) ? atoll(getenv("NULLGPU_" #name)) : DEFAULT_##name)

__attribute__((constructor)) static void start(void) {
    settings = (Settings){
        .kernel_ns = SETTING(KERNEL_NS),
        .flop_ns = SETTING(FLOP_NS),
        .devices = SETTING(DEVICES),
        .memory_bytes = SETTING(MEMORY_BYTES),
        .queue_length = SETTING(QUEUE_LENGTH),
        .graph_copies_as_kernels = SETTING(GRAPH_COPIES_AS_KERNELS),
        .spin_factor = SETTING(SPIN_FACTOR),
    };
    if (settings.devices < 1 || settings.devices > MAX_DEVICES || settings.queue_length < 1) {
        fprintf(stderr, "null GPU: it needs 1 to %d devices and a queue length of 1 or more\n", MAX_DEVICES);
        exit(EXIT_FAILURE);
    }
    pthread_atfork(NULL, NULL, after_fork);
}
