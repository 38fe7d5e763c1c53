/* The functions of NVIDIA's libraries that must do more than report success. See cuda_stand_ins.py.

   No kernel runs. Device memory is zeroed host memory, and a launch is only checked against the device's limits.
   Events go, one a line, to the file descriptor that $CUDA_STAND_IN_LOG names. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned x, y, z; } dim3;
typedef struct { dim3 grid, block; size_t shared; void *stream; } Launch;

enum { INVALID_CONFIGURATION = 9, DEVICE_TO_HOST = 2, CUDNN_BAD_PARAM = 2000, CUDNN_MOST_AXES = 8 };
enum { MOST_THREADS = 1024, MOST_BLOCK_Z = 64, MOST_GRID_YZ = 65535, PROCESSORS = 108, THREADS_PER_PROCESSOR = 2048 };
enum { SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 163 << 10, SHARED_BYTES_PER_PROCESSOR = 164 << 10 };
static const size_t MEMORY = (size_t)1 << 36;

void report(const char *event, const char *detail) {
    const char *log = getenv("CUDA_STAND_IN_LOG");
    if (log) dprintf(atoi(log), "%s %s\n", event, detail);
}

/* The device */

static int capability(void) {
    const char *chosen = getenv("CUDA_STAND_IN_SM");
    return chosen ? atoi(chosen) : 80;
}

#define FIELD(type, structure, offset) (*(type *)((char *)(structure) + (offset)))

/* The offsets are those of CUDA 13's cudaDeviceProp, so that building needs no headers. */
int cudaGetDeviceProperties(void *of, int device) {
    memset(of, 0, 1008);
    FIELD(size_t, of, 288) = MEMORY;
    FIELD(size_t, of, 296) = SHARED_BYTES;
    FIELD(int, of, 304) = 65536; /* registers a block */
    FIELD(int, of, 308) = 32;    /* threads a warp */
    FIELD(int, of, 320) = MOST_THREADS;
    FIELD(dim3, of, 324) = (dim3){MOST_THREADS, MOST_THREADS, MOST_BLOCK_Z};
    FIELD(dim3, of, 336) = (dim3){INT32_MAX, MOST_GRID_YZ, MOST_GRID_YZ};
    FIELD(int, of, 360) = capability() / 10;
    FIELD(int, of, 364) = capability() % 10;
    FIELD(int, of, 384) = PROCESSORS;
    FIELD(int, of, 604) = THREADS_PER_PROCESSOR;
    FIELD(size_t, of, 624) = SHARED_BYTES_PER_PROCESSOR;
    FIELD(size_t, of, 672) = MOST_SHARED_BYTES;
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) { /* by cudaDeviceAttr */
        case 1: *value = MOST_THREADS; break;
        case 5: *value = INT32_MAX; break;
        case 6: case 7: *value = MOST_GRID_YZ; break;
        case 8: *value = SHARED_BYTES; break;
        case 10: *value = 32; break;
        case 16: *value = PROCESSORS; break;
        case 39: *value = THREADS_PER_PROCESSOR; break;
        case 75: *value = capability() / 10; break;
        case 76: *value = capability() % 10; break;
        case 81: *value = SHARED_BYTES_PER_PROCESSOR; break;
        case 97: *value = MOST_SHARED_BYTES; break;
        default: *value = 0;
    }
    return 0;
}

int cudaFuncGetAttributes(void *of, const void *kernel) {
    memset(of, 0, 144);
    FIELD(int, of, 24) = MOST_THREADS;
    FIELD(int, of, 32) = FIELD(int, of, 36) = capability(); /* of its PTX and of its binary */
    return 0;
}

#define ANSWER(function, type, value) int function(type *answer) { *answer = value; return 0; }
ANSWER(cudaGetDevice, int, 0)
ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cudaDriverGetVersion, int, 13000)
ANSWER(cudaRuntimeGetVersion, int, 13000)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
int cudaStreamIsCapturing(void *stream, int *is_capturing) { *is_capturing = 0; return 0; }
long cudnnGetVersion(void) { return 92400; }
long getInferLibVersion(void) { return 101400; }

/* Memory */

void *allocate(size_t bytes) { /* calloc leaves the pages of a large block untouched */
    char *block = calloc(bytes + 512, 1), *aligned = (char *)(((uintptr_t)block + 256) & ~(uintptr_t)255);
    if (!block) return NULL;
    ((void **)aligned)[-1] = block;
    return aligned;
}
int cudaFree(void *aligned) { if (aligned) free(((void **)aligned)[-1]); return 0; }
int cudaFreeHost(void *aligned) { return cudaFree(aligned); }
int cudaMalloc(void **block, size_t bytes) { return (*block = allocate(bytes)) ? 0 : 2; }
int cudaMallocHost(void **block, size_t bytes) { return cudaMalloc(block, bytes); }
int cudaHostAlloc(void **block, size_t bytes) { return cudaMalloc(block, bytes); }
int cudaMemGetInfo(size_t *unused, size_t *all) { *unused = *all = MEMORY; return 0; }

int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    memmove(to, from, bytes);
    report("copy", direction == DEVICE_TO_HOST ? "to host" : "to device");
    return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction) {
    return cudaMemcpy(to, from, bytes, direction);
}
int cudaMemset(void *to, int value, size_t bytes) { memset(to, value, bytes); report("launch", "memset"); return 0; }
int cudaMemsetAsync(void *to, int value, size_t bytes) { return cudaMemset(to, value, bytes); }

/* Launches */

typedef struct Kernel { const void *address; const char *name; struct Kernel *next; } Kernel;
static Kernel *kernels;
static Launch configured;
static int error;

void *__cudaRegisterFatBinary(void *binary) { return &kernels; }
void __cudaRegisterFunction(void *binary, const void *address, char *symbol, const char *name) {
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){address, name, kernels};
    kernels = kernel;
}
int __cudaGetKernel(const void **kernel, const void *address) { *kernel = address; return 0; }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    configured = (Launch){grid, block, shared, stream};
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configured.grid, *block = configured.block, *shared = configured.shared, *stream = configured.stream;
    return 0;
}

static int fits(const Launch *launch) {
    dim3 grid = launch->grid, block = launch->block;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    int grid_fits = grid.x - 1 < INT32_MAX && grid.y - 1 < MOST_GRID_YZ && grid.z - 1 < MOST_GRID_YZ;
    return grid_fits && threads - 1 < MOST_THREADS && block.z <= MOST_BLOCK_Z && launch->shared <= MOST_SHARED_BYTES;
}

int cudaLaunchKernelExC(const Launch *launch, const void *address, void **arguments) {
    const Kernel *kernel = kernels;
    while (kernel && kernel->address != address) kernel = kernel->next;
    const char *name = kernel ? kernel->name : "unnamed";
    report("launch", name);
    if (strstr(name, "AddBiasTransposeLarge") && !*(void **)arguments[2]) report("fault", "a kernel reads a null bias");
    if (fits(launch)) return 0;
    report("fault", "a launch is empty, or past the device's limits");
    return error = INVALID_CONFIGURATION;
}
int cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
    return cudaLaunchKernelExC(&(Launch){grid, block, shared, stream}, address, arguments);
}
int __cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
    return cudaLaunchKernel(address, grid, block, arguments, shared, stream);
}

int cudaPeekAtLastError(void) { return error; }
int cudaGetLastError(void) { int last = error; error = 0; return last; }
const char *cudaGetErrorString(int code) { return "refused by the stand-in"; }
const char *cudaGetErrorName(int code) { return "error"; }
const char *cudnnGetErrorString(int code) { return "refused by the stand-in"; }

/* cuDNN */

int cudnnSetTensorNdDescriptor(void *tensor, int dtype, int rank, const int *sizes) {
    for (int axis = 0; axis < rank; axis++)
        if (sizes[axis] <= 0) return CUDNN_BAD_PARAM;
    return rank <= CUDNN_MOST_AXES ? 0 : CUDNN_BAD_PARAM;
}

/* Its planner offers one engine for every convolution. */
int cudnnBackendCreateDescriptor(int kind, long *descriptor) { *descriptor = 1; return 0; }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
    enum { INT64 = 3, BACKEND_DESCRIPTOR = 15, INT32 = 23, ENGINE_CONFIGS = 202 };
    if (count) *count = type == INT64 || name == ENGINE_CONFIGS || (type == BACKEND_DESCRIPTOR && wanted == 1);
    if (values && (type == INT64 || type == INT32)) memset(values, 0, type == INT64 ? 8 : 4);
    return 0;
}

/* Each matrix of a recurrent layer has one element, at the start of the weights. */
int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t bytes, void *weights, int gate, void *of_matrix,
                            void **matrix, void *of_bias, void **bias) {
    *matrix = *bias = weights;
    return 0;
}
int cudnnGetTensorNdDescriptor(void *tensor, int wanted, int *dtype, int *rank, int *sizes, int *strides) {
    for (*rank = 0; *rank < wanted; ++*rank) sizes[*rank] = strides[*rank] = 1;
    return 0;
}
int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { *bytes = 1; return 0; }
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *input, size_t *work, size_t *reserve) {
    *work = *reserve = 1;
    return 0;
}
