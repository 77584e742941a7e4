/* Device memory is host memory that is mapped and mostly never touched. Only copies to or from the host move bytes. */
#include "nullgpu.h"

#include <sys/mman.h>

enum { TRANSFER_LATENCY_NS = 1000, PAGEABLE_BYTES_PER_NS = 10, PINNED_BYTES_PER_NS = 25, DEVICE_BYTES_PER_NS = 1000 };

typedef struct Block {
    char *start;
    size_t size;
    CUpti_ActivityMemoryKind kind;
    int device;
    struct Block *next;
} Block;

static Block *blocks;
static int64_t used_bytes[MAX_DEVICES];

static void add_block(void *start, size_t size, CUpti_ActivityMemoryKind kind) {
    LOCK_STATE;
    Block *block = malloc(sizeof *block);
    *block = (Block){start, size, kind, stream_of(NULL)->device, blocks};
    blocks = block;
    if (kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) used_bytes[block->device] += size;
}

/* Returns the size of the block, or 0 if there is none. */
static size_t remove_block(void *start) {
    LOCK_STATE;
    for (Block **link = &blocks; *link; link = &(*link)->next) {
        Block block = **link;
        if (block.start != start) continue;
        if (block.kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) used_bytes[block.device] -= block.size;
        free(*link);
        *link = block.next;
        return block.size;
    }
    return 0;
}

static Block block_of(const void *address) {
    LOCK_STATE;
    for (Block *block = blocks; block; block = block->next)
        if ((uintptr_t)address - (uintptr_t)block->start < block->size) return *block;
    return (Block){.kind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE};
}

static cudaError_t allocate(void **address, size_t size, CUpti_ActivityMemoryKind kind) {
    RETURN_IF_ERROR(refuse_after_fork("an allocation"));
    RETURN_IF_ERROR(refuse_during_capture());
    *address = NULL;
    if (!size) return cudaSuccess;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    add_block(start, size, kind);
    *address = start;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = settings.memory_bytes;
    *free_bytes = settings.memory_bytes - used_bytes[use_current_device()];
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    LOCK_STATE;
    if (size > (size_t)(settings.memory_bytes - used_bytes[use_current_device()])) return fail(cudaErrorMemoryAllocation);
    return allocate(address, size, CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
}

cudaError_t cudaFree(void *address) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    int device = use_current_device();
    if (!address) return cudaSuccess;
    RETURN_IF_ERROR(refuse_during_capture());
    wait_for_device(device);
    munmap(address, remove_block(address));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { return allocate(address, size, CUPTI_ACTIVITY_MEMORY_KIND_PINNED); }
cudaError_t cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, cudaHostAllocDefault); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
    add_block(address, size, CUPTI_ACTIVITY_MEMORY_KIND_PINNED);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *address) { return remove_block(address) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    Block block = block_of(address);
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = block.device};
    if (block.kind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED) attributes->type = cudaMemoryTypeHost;
    if (block.kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) attributes->type = cudaMemoryTypeDevice;
    return cudaSuccess;
}

/* Triton asks for the device address of each argument, and for no other attribute. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = address;
    return CUDA_SUCCESS;
}

static CUpti_ActivityMemcpyKind direction_of(Block source, Block destination) {
    bool to_device = destination.kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    if (source.kind != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
    if (!to_device) return CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    return source.device == destination.device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
}

/* A copy to or from pageable memory blocks the host until it is done, even through this call. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t handle) {
    Stream *stream = stream_of(handle);
    Block source = block_of(from), destination = block_of(to);
    bool is_pageable = source.kind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE || destination.kind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    bool stays_on_devices = source.kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE && destination.kind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    size_t bytes_per_ns = is_pageable ? PAGEABLE_BYTES_PER_NS : stays_on_devices ? DEVICE_BYTES_PER_NS : PINNED_BYTES_PER_NS;
    Work copy = {
        .kind = CUPTI_ACTIVITY_KIND_MEMCPY,
        .duration = TRANSFER_LATENCY_NS + size / bytes_per_ns,
        .bytes = size,
        .direction = direction_of(source, destination),
        .source = source.kind,
        .destination = destination.kind,
    };
    RETURN_IF_ERROR(submit(stream, CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync, copy));
    if (stream->capture || !size) return cudaSuccess;
    if (!stays_on_devices) memcpy(to, from, size);
    if (is_pageable) wait_until(stream->busy_until);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    RETURN_IF_ERROR(cudaMemcpyAsync(to, from, size, kind, NULL));
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    Work fill = {
        .kind = CUPTI_ACTIVITY_KIND_MEMSET,
        .duration = TRANSFER_LATENCY_NS + size / DEVICE_BYTES_PER_NS,
        .bytes = size,
        .destination = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
    };
    return submit(stream_of(stream), CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async, fill);
}

cudaError_t cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }
