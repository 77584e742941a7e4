/* cuBLAS launches one kernel for each product. Arguments after the last one that matters are left undeclared. */
#include "nullgpu.h"

typedef struct {
    cudaStream_t stream;
} Handle;

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof **handle);
    return 0;
}

int cublasLtCreate(Handle **handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(Handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

#define PRODUCT(function) \
    int function(Handle *handle) { return launch_kernel(handle->stream, "null_gemm"); }
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasSdot_v2)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a_layout, void *b_layout, void *c_layout,
                                   void *d_layout, void *preference, int wanted, void *results, int *count) {
    *count = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace,
                   size_t workspace_size, cudaStream_t stream) {
    return launch_kernel(stream, "null_lt_gemm");
}
