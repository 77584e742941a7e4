/* Devices and their primary contexts. Each device describes itself as an H100. */
#include "nullgpu.h"

#define DEVICE_NAME "NVIDIA H100 80GB HBM3"
enum { VERSION = 13000, FIRST_UUID_BYTE = 0xa0, CLOCK_KHZ = 1000000, HIGHEST_PRIORITY = -3 };

static const struct cudaDeviceProp H100 = {
    .name = DEVICE_NAME,
    .major = 9,
    .warpSize = 32,
    .multiProcessorCount = 132,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .l2CacheSize = 50 << 20,
    .unifiedAddressing = 1,
};

struct CUctx_st {
    bool is_active;
};

static struct CUctx_st contexts[MAX_DEVICES];
static __thread CUcontext current_context;
static bool is_initialized;

static bool exists(int device) { return device >= 0 && device < settings.devices; }
static int current_device(void) { return current_context ? current_context - contexts : 0; }

static void make_current(int device) {
    current_context = &contexts[device];
    current_context->is_active = is_initialized = true;
}

/* The runtime gives a thread its context at the first call that needs one. */
int use_current_device(void) {
    make_current(current_device());
    return current_device();
}

static int attribute(enum cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return H100.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return H100.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerMultiprocessor;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrClockRate: return CLOCK_KHZ;
    default: return 0;
    }
}

/* The runtime */

cudaError_t cudaGetDeviceCount(int *count) {
    is_initialized = true;
    *count = settings.devices;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    RETURN_IF_ERROR(refuse_after_fork(__func__));
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    make_current(device);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = HIGHEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = device != peer;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    *properties = H100;
    properties->totalGlobalMem = settings.memory_bytes;
    properties->pciBusID = device;
    cuDeviceGetUuid(&properties->uuid, device);
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* The driver. Its attributes and errors have the same numbers as the runtime's. */

CUresult cuInit(unsigned flags) {
    is_initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *count) { return is_initialized ? (CUresult)cudaGetDeviceCount(count) : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)which, device);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    snprintf(name, size, DEVICE_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    for (size_t i = 0; i < sizeof uuid->bytes; i++) uuid->bytes[i] = FIRST_UUID_BYTE + device + i;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
    if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *is_active = contexts[device].is_active;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    *context = &contexts[device];
    contexts[device].is_active = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
    report_call(CUPTI_DRIVER_TRACE_CBID_cuCtxGetCurrent);
    *context = current_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current_context = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device();
    return current_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
