/* Fills NVIDIA's own structures, and reads them as the C library does. */
#define _GNU_SOURCE
#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#define CUDAAPI
typedef void *CUcontext, *CUstream, *CUevent, *CUgraph, *CUgraphNode, *CUgraphExec, *CUmodule, *CUfunction;
typedef void *CUgreenCtx, *cudaStream_t, *CUlibrary, *CUkernel;
typedef int CUdevice, CUresult, CUgraphNodeType, CUdevice_attribute, CUstreamAttrID, CUstreamAttrValue, CUjit_option;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { uint64_t words[4]; } CUaccessPolicyWindow;
#include <cupti_activity.h>
#include <cupti_version.h>

enum { THEIR_SUCCESS = CUPTI_SUCCESS, THEIR_END = CUPTI_ERROR_MAX_LIMIT_REACHED, THEIR_ENTER = CUPTI_API_ENTER };
#define CUPTI_SUCCESS OUR_SUCCESS
#define CUPTI_ERROR_MAX_LIMIT_REACHED OUR_END
#define CUPTI_API_ENTER OUR_ENTER
#include "cupti_bridge.c"

/* The structure that each release's headers name for each kind. */
#if CUPTI_API_VERSION >= 130500
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Copy;
typedef CUpti_ActivityMemset5 Memset;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
#else
#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Copy;
#else
typedef CUpti_ActivityMemcpy5 Copy;
#endif
typedef CUpti_ActivityMemset4 Memset;
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
#endif

#define SHARED .start = 11, .end = 12, .deviceId = 3, .streamId = 14, .correlationId = 15, .graphNodeId = 16ull << 32
static DeviceEvent event;
static uint64_t name;
static Launch call;

static int only_record(uint8_t *data, size_t size, const uint8_t **record) {
    return (void)size, *record ? THEIR_END : (*record = data, THEIR_SUCCESS);
}

static void walk(void *record, int is_event) {
    size_t counts[2];
    assert(!stepstats_walk(only_record, record, 1, &event, &name, &call, 1, counts) && counts[!is_event] == 1);
    assert(event.start == 11 && event.end == 12 && event.device == 3 && event.stream == 14);
    assert(event.correlation == 15 && event.graph_node == 16ull << 32);
}

int main(void) {
    Kernel kernel = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, SHARED, .name = "k", .gridX = 1, 2, 3, .blockX = 4, 5, 6};
    walk(&kernel, 1);
    assert(event.kind == KIND_KERNEL && name == (uintptr_t)kernel.name);
    for (unsigned i = 0; i < 3; i++) assert(event.grid[i] == 1 + i && event.block[i] == 4 + i);

    walk(&(Copy){CUPTI_ACTIVITY_KIND_MEMCPY, SHARED, .bytes = 17, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH,
                 .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE}, 1);
    assert(event.kind == KIND_COPY && event.bytes == 17 && event.copy_kind == 2 && strstr((char *)name, "-> Pageable"));
    walk(&(PeerCopy){CUPTI_ACTIVITY_KIND_MEMCPY2, SHARED, .bytes = 18, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP}, 1);
    assert(event.kind == KIND_COPY && event.bytes == 18 && event.copy_kind == 10);
    walk(&(Memset){CUPTI_ACTIVITY_KIND_MEMSET, SHARED, .bytes = 19, .value = 7}, 1);
    assert(event.kind == KIND_MEMSET && event.bytes == 19 && !event.copy_kind);
    for (int i = 0; i < 2; i++) {
        CUpti_ActivityKind kind = i ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
        walk(&(CUpti_ActivityAPI){kind, .start = 21, .threadId = 22, .correlationId = 23 + i}, 0);
        assert(call.time == 21 && call.thread == 22 && call.correlation == 23u + i);
    }

    assert((int)OUR_ENTER == THEIR_ENTER && offsetof(CallbackData, site) == offsetof(CUpti_CallbackData, callbackSite));
    assert(offsetof(CallbackData, correlation) == offsetof(CUpti_CallbackData, correlationId));
    /* collector/stepstats/cuda/native.py and cupti.py have these. */
    assert(sizeof(CUpti_ActivityAPI) >= 40 && CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED == 39);
    assert(CUPTI_CB_DOMAIN_DRIVER_API == 1 && CUPTI_CB_DOMAIN_RUNTIME_API == 2);
    assert(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED == 1 && CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT == 0);
}
