/* Kernel launches, under the names that their libraries register. */
#include "nullgpu.h"

enum { TABLE_SIZE = 1 << 18, MAX_THREADS_PER_BLOCK = 1024, ARCHITECTURE = 90, REGISTERS = 32, BLOCKS_PER_MULTIPROCESSOR = 2 };

typedef struct {
    const void *host_function;
    const char *name;
} Registration;

static Registration registrations[TABLE_SIZE];
static __thread void *configured_stream;

/* The function's entry in the hash table, or the free entry where it belongs. */
static Registration *registration_of(const void *host_function) {
    size_t slot = ((uintptr_t)host_function >> 3) * 2654435761u % TABLE_SIZE;
    while (registrations[slot].host_function && registrations[slot].host_function != host_function) slot = (slot + 1) % TABLE_SIZE;
    return &registrations[slot];
}

cudaError_t launch_for(const void *stream, const char *name, int64_t duration) {
    Work kernel = {.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = name, .duration = duration};
    return submit(stream_of(stream), CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, kernel);
}

cudaError_t launch_kernel(const void *stream, const char *name) { return launch_for(stream, name, settings.kernel_ns); }

/* torch.cuda._sleep(cycles) and the doctor each launch a kernel that spins for as long as its first argument says.
 * The clock runs at 1 GHz, so a cycle is a nanosecond. */
static cudaError_t launch_with_arguments(const void *stream, const char *name, void **arguments) {
    if (strstr(name, "spin_kernel")) return launch_for(stream, name, *(int64_t *)arguments[0] * settings.spin_factor);
    return launch_kernel(stream, name);
}

/* The runtime */

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return launch_with_arguments(stream, registration_of(function)->name ?: "unregistered_kernel", arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK, .ptxVersion = ARCHITECTURE, .binaryVersion = ARCHITECTURE};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int block_size,
                                                                   size_t shared, unsigned flags) {
    *blocks = BLOCKS_PER_MULTIPROCESSOR;
    return cudaSuccess;
}

/* The calls that nvcc generates, to register a kernel and for the <<<...>>> syntax */

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const void *function, const char *name) {
    *registration_of(function) = (Registration){function, name};
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    configured_stream = stream;
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *stream = configured_stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

/* The driver, which Triton and the doctor use. The handle of a function is its name. */

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = 0;
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = MAX_THREADS_PER_BLOCK;
    if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = REGISTERS;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    return (CUresult)launch_with_arguments(stream, (const char *)function, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return (CUresult)launch_kernel(config->hStream, (const char *)function);
}
