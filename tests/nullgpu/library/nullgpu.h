/* What the parts of the null GPU share. Times are nanoseconds of CLOCK_MONOTONIC. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The environment variable NULLGPU_KERNEL_NS replaces DEFAULT_KERNEL_NS, and so on. */
#define DEFAULT_KERNEL_NS 10000
#define DEFAULT_FLOP_NS 0 /* If it is not 0, a matrix product takes this long for each FLOP instead. */
#define DEFAULT_DEVICES 2
#define DEFAULT_MEMORY_BYTES (INT64_C(80) << 30) /* Of each device. */
#define DEFAULT_QUEUE_LENGTH 1024                /* The unfinished launches that a stream holds before one blocks. */
#define DEFAULT_GRAPH_COPIES_AS_KERNELS 0        /* Some drivers run a graph's copies and memsets as kernels. */
#define DEFAULT_SPIN_FACTOR 1                    /* A spinning kernel takes this many times as long as it is told to. */

enum { MAX_DEVICES = 8 };

typedef struct {
    int64_t kernel_ns, flop_ns, devices, memory_bytes, queue_length, graph_copies_as_kernels, spin_factor;
} Settings;

extern Settings nullgpu_settings; /* Python can change them too. */
#define settings nullgpu_settings

/* One kernel, copy or memset. */
typedef struct {
    CUpti_ActivityKind kind;
    int64_t duration;
    const char *name;
    size_t bytes;
    CUpti_ActivityMemcpyKind direction;
    CUpti_ActivityMemoryKind source, destination;
} Work;

typedef struct Graph {
    uint32_t id;
    Work *nodes;
    size_t node_count;
    /* These describe its capture. */
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool is_invalidated;
} Graph;

typedef struct Stream {
    int id, device;
    int64_t busy_until;
    int64_t *queue; /* A ring with the times at which the latest launches finish. */
    size_t launch_count;
    Graph *capture;
    struct Stream *next;
} Stream;

#pragma GCC visibility push(hidden)

/* process.c */
extern pthread_mutex_t state_lock;
int64_t now(void);
void wait_until(int64_t time);
cudaError_t fail(cudaError_t error);
cudaError_t refuse_after_fork(const char *function);

/* devices.c */
int use_current_device(void);

/* streams.c */
extern Stream *all_streams;
Stream *stream_of(const void *handle);
void wait_for_device(int device);

/* graphs.c */
cudaError_t invalidate(Graph *capture, cudaError_t error);
cudaError_t refuse_during_capture(void);
cudaError_t add_to_capture(Graph *capture, Work work);

/* queue.c */
cudaError_t submit(Stream *stream, CUpti_driver_api_trace_cbid call, Work work);
void run(Stream *stream, CUpti_driver_api_trace_cbid call, const Work *work, size_t count, uint32_t graph_id);

/* records.c */
enum { MAX_RECORD_SIZE = sizeof(CUpti_ActivityKernel10) };
size_t write_record(void *to, const Work *work, const Stream *stream, int64_t start, uint32_t graph_id, size_t node);
void report_launch(CUpti_driver_api_trace_cbid call, const void *records, size_t count);
void report_call(CUpti_driver_api_trace_cbid call);

/* kernels.c */
cudaError_t launch_kernel(const void *stream, const char *name);
cudaError_t launch_for(const void *stream, const char *name, int64_t duration);

#pragma GCC visibility pop

#define RETURN_IF_ERROR(call) \
    do { \
        cudaError_t error_ = (call); \
        if (error_) return error_; \
    } while (0)

/* Holds the lock until the end of the enclosing block. */
static inline void unlock_state(int *unused) { pthread_mutex_unlock(&state_lock); }
#define LOCK_STATE __attribute__((cleanup(unlock_state), unused)) int locked_ = pthread_mutex_lock(&state_lock)
