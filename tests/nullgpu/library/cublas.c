/* cuBLAS launches one kernel for each product. Arguments after the last one that matters are left undeclared. */
#include "nullgpu.h"

#include <library_types.h>

typedef struct {
    cudaStream_t stream;
} Handle;

typedef struct {
    cudaDataType type;
    int64_t rows, columns;
} Layout;

/* The names spell the type as cuBLAS's own do. */
static const char *kernel_name(cudaDataType type) {
    switch (type) {
    case CUDA_R_32F: return "null_gemm_f32f32_f32f32";
    case CUDA_R_16F: return "null_gemm_f16f16_f16f32";
    case CUDA_R_16BF: return "null_gemm_bf16bf16_bf16f32";
    default: return "null_gemm";
    }
}

static int multiply(cudaStream_t stream, cudaDataType type, int64_t multiplications) {
    int64_t duration = settings.flop_ns ? 2 * multiplications * settings.flop_ns : settings.kernel_ns;
    return launch_for(stream, kernel_name(type), duration);
}

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof **handle);
    return 0;
}

int cublasLtCreate(Handle **handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(Handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

int cublasGemmEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha, void *a, cudaDataType type) {
    return multiply(handle->stream, type, (int64_t)m * n * k);
}

int cublasSgemm_v2(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k) {
    return multiply(handle->stream, CUDA_R_32F, (int64_t)m * n * k);
}

int cublasDgemm_v2(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k) {
    return multiply(handle->stream, CUDA_R_64F, (int64_t)m * n * k);
}

/* These take as long as any other kernel, whatever their size. */
#define OTHER_PRODUCT(function) \
    int function(Handle *handle) { return launch_kernel(handle->stream, "null_gemm"); }
OTHER_PRODUCT(cublasSgemmEx)
OTHER_PRODUCT(cublasSgemmStridedBatched)
OTHER_PRODUCT(cublasDgemmStridedBatched)
OTHER_PRODUCT(cublasGemmStridedBatchedEx)
OTHER_PRODUCT(cublasSgemv_v2)
OTHER_PRODUCT(cublasSdot_v2)

int cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, uint64_t rows, uint64_t columns) {
    *layout = malloc(sizeof **layout);
    **layout = (Layout){type, rows, columns};
    return 0;
}

int cublasLtMatrixLayoutDestroy(Layout *layout) {
    free(layout);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a_layout, void *b_layout, void *c_layout,
                                   void *d_layout, void *preference, int wanted, void *results, int *count) {
    *count = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, Layout *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, Layout *d_layout, void *algorithm, void *workspace,
                   size_t workspace_size, cudaStream_t stream) {
    return multiply(stream, a_layout->type, a_layout->rows * a_layout->columns * d_layout->columns);
}
