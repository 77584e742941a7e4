/* The driver calls that stepstats makes. */
#include <string.h>

static int initialized;
static __thread int has_no_context, capture_mode;

static void (*on_call)(unsigned);

void standin_report_calls(void (*to)(unsigned)) { on_call = to; }
void standin_set_initialized(int value) { initialized = value; }
void standin_drop_context(int value) { has_no_context = value; }
int standin_capture_mode(void) { return capture_mode; }

int cuCtxGetCurrent(void **context) {
    if (!initialized) return 3; /* CUDA_ERROR_NOT_INITIALIZED */
    if (on_call) on_call(304);
    *context = has_no_context ? 0 : &initialized;
    return 0;
}

int cuCtxGetDevice(int *device) { return *device = 0, has_no_context ? 201 : 0; }

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++) uuid[i] = 0xa0 + i + device;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, "NVIDIA H100 80GB HBM3", size), device; }

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode, *mode = previous;
    return 0;
}
