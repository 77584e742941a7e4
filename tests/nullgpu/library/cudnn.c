/* cuDNN launches one kernel for each convolution or batch norm. Only its interface from before version 8 is here. */
#include "nullgpu.h"

#include <cudnn_version.h>

typedef struct {
    cudaStream_t stream;
} Handle;

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

int cudnnCreate(Handle **handle) {
    *handle = calloc(1, sizeof **handle);
    return 0;
}

int cudnnSetStream(Handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

#define KERNEL(function) \
    int function(Handle *handle) { return launch_kernel(handle->stream, "null_" #function); }
KERNEL(cudnnConvolutionForward)
KERNEL(cudnnConvolutionBackwardData)
KERNEL(cudnnConvolutionBackwardFilter)
KERNEL(cudnnBatchNormalizationForwardInference)
KERNEL(cudnnBatchNormalizationForwardTrainingEx)
KERNEL(cudnnBatchNormalizationBackwardEx)

/* cudnnConvolutionFwdAlgoPerf_t, and its two twins for backward. */
typedef struct {
    int algorithm, status;
    float milliseconds;
    size_t workspace;
    int is_deterministic, math_type, reserved[3];
} Choice;

/* The first algorithm is always the best. */
#define CHOOSE(function, ...) \
    int function(__VA_ARGS__, int wanted, int *count, Choice *choices) { \
        *count = 1; \
        choices[0] = (Choice){.is_deterministic = 1}; \
        return 0; \
    }
#define FIVE_ARGUMENTS void *a, void *b, void *c, void *d, void *e
#define SIX_ARGUMENTS FIVE_ARGUMENTS, void *f
CHOOSE(cudnnGetConvolutionForwardAlgorithm_v7, FIVE_ARGUMENTS)
CHOOSE(cudnnGetConvolutionBackwardDataAlgorithm_v7, FIVE_ARGUMENTS)
CHOOSE(cudnnGetConvolutionBackwardFilterAlgorithm_v7, FIVE_ARGUMENTS)
CHOOSE(cudnnFindConvolutionForwardAlgorithmEx, SIX_ARGUMENTS, void *g, void *h)
CHOOSE(cudnnFindConvolutionBackwardDataAlgorithmEx, SIX_ARGUMENTS, void *g, void *h)
CHOOSE(cudnnFindConvolutionBackwardFilterAlgorithmEx, SIX_ARGUMENTS, void *g, void *h)

/* No call needs a workspace. Each of these takes some number of arguments before the size that it returns. */
#define NO_WORKSPACE(function, ...) \
    int function(__VA_ARGS__, size_t *size) { \
        *size = 0; \
        return 0; \
    }
NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize, SIX_ARGUMENTS)
NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize, SIX_ARGUMENTS)
NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize, SIX_ARGUMENTS)
NO_WORKSPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, FIVE_ARGUMENTS)
NO_WORKSPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SIX_ARGUMENTS, void *g, void *h)
NO_WORKSPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SIX_ARGUMENTS, void *g, void *h, void *i, void *j)
