/* The driver's calls for streams and graphs, passed on to the null GPU's runtime, and a kernel that spins. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned x, y, z; } Size;
int cudaStreamCreateWithPriority(void **, unsigned, int), cudaStreamSynchronize(void *), cudaStreamQuery(void *);
int cudaStreamBeginCapture(void *, int), cudaStreamEndCapture(void *, void **), cudaGraphLaunch(void *, void *);
int cudaLaunchKernel(const void *, Size, Size, void **, size_t, void *);
void __cudaRegisterFunction(void **, const void *, const char *);

int cuStreamCreate(void **stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
int cuStreamSynchronize(void *stream) { return cudaStreamSynchronize(stream); }
int cuStreamQuery(void *stream) { return cudaStreamQuery(stream); }
int cuStreamBeginCapture_v2(void *stream, int mode) { return cudaStreamBeginCapture(stream, mode); }
int cuStreamEndCapture(void *stream, void **graph) { return cudaStreamEndCapture(stream, graph); }
int cuGraphInstantiateWithFlags(void **executable, void *graph, uint64_t flags) { return *executable = graph, 0; }
int cuGraphLaunch(void *graph, void *stream) { return cudaGraphLaunch(graph, stream); }

/* The handle of a function is its name. The runtime lets one that is called spin_kernel run for its first argument. */
int cuLaunchKernel(const char *name, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f,
                   unsigned shared, void *stream, void **arguments, void **extra) {
    if (strcmp(name, "stepstats_spin_kernel")) {
        __typeof__(cuLaunchKernel) *launch = dlsym(RTLD_NEXT, "cuLaunchKernel");
        return launch(name, a, b, c, d, e, f, shared, stream, arguments, extra);
    }
    int64_t length = *(int64_t *)arguments[0] * (getenv("FAULT") ? 2 : 1);
    __cudaRegisterFunction(NULL, name, name);
    return cudaLaunchKernel(name, (Size){1, 1, 1}, (Size){1, 1, 1}, (void *[]){&length}, 0, stream);
}
