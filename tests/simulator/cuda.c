/* Stands in for CUDA's runtime and driver, so that torch's own host code runs with no GPU.
 *
 * Device memory is anonymous host memory. A kernel launch is checked against CUDA's limits and counted, and
 * does nothing: simulated_operators.py writes its result. simulate.py builds and preloads this file.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SUCCEEDS(function) int function() { return cudaSuccess; }
enum { MOST_DEVICES = 8, PINNED = -1, PAGEABLE = -2, MULTIPROCESSORS = 40, THREADS = 1024, SHARED = 48 << 10 };

/* simulated_gpu.State mirrors this. */
struct {
    atomic_long launches, waits, replays, uncomputed, contexts;
    long values, fault;
} simulator;

static struct { const char *name; int devices, capability, driver; size_t bytes; } card;
static _Thread_local int current, pending, covered;

__attribute__((constructor)) static void read_card(void) {
    card.name = getenv("SIMULATED_NAME");
    if (!card.name) return;
    card.devices = atoi(getenv("SIMULATED_DEVICES"));
    card.capability = atoi(getenv("SIMULATED_CAPABILITY"));
    card.driver = atoi(getenv("SIMULATED_DRIVER"));
    card.bytes = (size_t)atol(getenv("SIMULATED_MIB")) << 20;
    simulator.values = 1;
}

/* While this thread is covered, Python will compute the result of whatever it launches. */
int simulator_cover(int on) { int before = covered; covered = on; return before; }

/* ---------------------------------------------------------------- errors */

static int outcome(int error) { if (error) pending = error; return error; }
int cudaPeekAtLastError(void) { return simulator.fault ? simulator.fault : pending; }
int cudaGetLastError(void) { int error = cudaPeekAtLastError(); pending = cudaSuccess; return error; }

const char *cudaGetErrorString(int error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "an error of the simulated GPU";
    }
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = cudaGetErrorString(error); return 0; }

/* ---------------------------------------------------------------- devices */

static void open_context(void) { simulator.contexts |= 1 << current; }
static int most_shared(void) { return card.capability < 80 ? 64 << 10 : 99 << 10; }
static int resident_threads(void) { return card.capability < 80 ? 1024 : 1536; }

int cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return cudaSuccess; }
int cudaDriverGetVersion(int *version) { *version = card.driver; return cudaSuccess; }
int cudaGetDevice(int *device) { *device = current; return cudaSuccess; }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 0; return cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -5; return cudaSuccess; }

int cudaGetDeviceCount(int *count) {
    int too_old = card.driver / 1000 < CUDA_VERSION / 1000;
    *count = too_old ? 0 : card.devices;
    return too_old ? cudaErrorInsufficientDriver : cudaSuccess;
}

int cudaSetDevice(int device) {
    if (device < 0 || device >= card.devices) return outcome(cudaErrorInvalidDevice);
    current = device;
    open_context();
    return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = card.capability / 10, .minor = card.capability % 10, .totalGlobalMem = card.bytes,
        .multiProcessorCount = MULTIPROCESSORS, .warpSize = 32, .maxBlocksPerMultiProcessor = 16,
        .maxThreadsPerBlock = THREADS, .maxThreadsPerMultiProcessor = resident_threads(),
        .maxThreadsDim = {THREADS, THREADS, 64}, .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .sharedMemPerBlock = SHARED, .sharedMemPerBlockOptin = most_shared(),
        .sharedMemPerMultiprocessor = most_shared(), .regsPerBlock = 1 << 16, .regsPerMultiprocessor = 1 << 16,
        .l2CacheSize = 4 << 20, .memoryBusWidth = 256, .unifiedAddressing = 1, .pciBusID = device,
    };
    snprintf(properties->name, sizeof properties->name, "%s", card.name);
    return cudaSuccess;
}

/* The runtime and the driver number their attributes alike. */
int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = card.capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.capability % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = THREADS; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = resident_threads(); break;
    case cudaDevAttrMaxGridDimX: *value = 0x7fffffff; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = 1 << 16; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = SHARED; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = most_shared(); break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: *value = 1000000; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = 256; break;
    default: *value = 0;
    }
    return cudaSuccess;
}

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *count) { *count = card.devices; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { snprintf(name, room, "%s", card.name); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = card.bytes; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}
CUresult cuCtxGetDevice(CUdevice *device) { return cudaGetDevice(device); }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)&card; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0, *active = simulator.contexts >> device & 1;
    return 0;
}

/* torch looks up every driver function that it might call. Those that are missing here, it never does. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)cuInit;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* ---------------------------------------------------------------- memory */

struct block { char *start; size_t bytes; int owner; struct block *next; };
static struct block *blocks;
static size_t used[MOST_DEVICES];
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

/* Pages that nothing writes cost nothing, so a run without values can fill a card larger than the host. */
static int map(void **pointer, size_t bytes, int owner) {
    if (simulator.fault) return simulator.fault;
    if (owner != PINNED && used[owner] + bytes > card.bytes) return outcome(cudaErrorMemoryAllocation);
    *pointer = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return outcome(cudaErrorMemoryAllocation);
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){*pointer, bytes, owner, blocks};
    blocks = block;
    if (owner != PINNED) used[owner] += bytes;
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}

static struct block **link_to(const char *pointer) {
    struct block **link = &blocks;
    while (*link && (size_t)(pointer - (*link)->start) > (*link)->bytes) link = &(*link)->next;
    return link;
}

static int owner_of(const void *pointer) {
    pthread_mutex_lock(&blocks_lock);
    struct block *block = *link_to(pointer);
    int owner = block ? block->owner : PAGEABLE;
    pthread_mutex_unlock(&blocks_lock);
    return owner;
}

int cudaMalloc(void **pointer, size_t bytes) { open_context(); return map(pointer, bytes, current); }
int cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return map(pointer, bytes, PINNED); }

int cudaFree(void *pointer) {
    pthread_mutex_lock(&blocks_lock);
    struct block **link = link_to(pointer), *block = *link;
    if (block) {
        *link = block->next;
        if (block->owner != PINNED) used[block->owner] -= block->bytes;
        munmap(block->start, block->bytes + 1);
        free(block);
    }
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}
int cudaFreeHost(void *pointer) { return cudaFree(pointer); }

int cudaMemGetInfo(size_t *available, size_t *total) {
    open_context();
    *total = card.bytes, *available = card.bytes - used[current];
    return simulator.fault;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    int owner = owner_of(pointer);
    *attributes = (struct cudaPointerAttributes){
        .type = owner == PAGEABLE ? cudaMemoryTypeUnregistered
                : owner == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
        .device = owner < 0 ? 0 : owner, .devicePointer = (void *)pointer, .hostPointer = (void *)pointer,
    };
    return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)answer = pointer;
    return owner_of((void *)pointer) == PAGEABLE ? CUDA_ERROR_INVALID_VALUE : 0;
}

/* A covered thread must not write: an operator in place still needs its inputs afterwards. */
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost || !covered) memmove(to, from, bytes);
    return simulator.fault;
}
int cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}
int cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    if (!covered && simulator.values) memset(to, byte, bytes);
    return simulator.fault;
}

/* ---------------------------------------------------------------- streams, events and graphs */

static struct { int active; cudaStream_t stream; unsigned long long id; } capture;

static int new_handle(void *place) { *(void **)place = calloc(1, sizeof(double)); return cudaSuccess; }

static int wait(int for_the_capture) {
    simulator.waits++;
    return outcome(capture.active && for_the_capture ? cudaErrorStreamCaptureUnsupported : simulator.fault);
}

int cudaDeviceSynchronize(void) { open_context(); return wait(1); }
int cudaStreamSynchronize(cudaStream_t stream) { return wait(stream == capture.stream); }
int cudaEventSynchronize(cudaEvent_t event) { return wait(1); }
int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return wait(1);
}

int cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return new_handle(stream); }
int cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; return cudaSuccess; }
int cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) { function(data); return 0; }

/* An event holds the host's time, so that timing loops end. It says nothing about any GPU. */
int cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }
int cudaEventDestroy(cudaEvent_t event) { free(event); return cudaSuccess; }
int cudaEventRecord(double *event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = 1e3 * now.tv_sec + 1e-6 * now.tv_nsec;
    return cudaSuccess;
}
int cudaEventRecordWithFlags(double *event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}
int cudaEventElapsedTime(float *milliseconds, double *start, double *end) { *milliseconds = *end - *start; return 0; }

int cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capture.active = 1, capture.stream = stream, capture.id++;
    return cudaSuccess;
}
int cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.active = 0, *graph = (cudaGraph_t)capture.id;
    return cudaSuccess;
}
int cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = capture.active && stream == capture.stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}
int cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                             cudaGraph_t *graph, void *dependencies, void *edges, size_t *count) {
    if (id) *id = capture.id;
    if (graph) *graph = (cudaGraph_t)capture.id;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return cudaSuccess; }
int cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
    *ready = (cudaGraphExec_t)graph;
    return cudaSuccess;
}
int cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { simulator.replays++; return simulator.fault; }

SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)

/* ---------------------------------------------------------------- kernels */

static int launch(dim3 grid, dim3 block, size_t shared) {
    size_t threads = (size_t)block.x * block.y * block.z;
    int grid_fits = grid.x - 1 < 0x7fffffff && grid.y - 1 < 0xffff && grid.z - 1 < 0xffff;
    int block_fits = threads - 1 < THREADS && block.z <= 64 && shared <= (size_t)most_shared();
    simulator.launches++;
    simulator.uncomputed += !covered && simulator.values;
    return grid_fits && block_fits ? simulator.fault : cudaErrorInvalidConfiguration;
}

int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return outcome(launch(grid, block, shared));
}
int cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *kernel, void **arguments) {
    return outcome(launch(how->gridDim, how->blockDim, how->dynamicSmemBytes));
}
CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **arguments, void **extra) {
    return launch((dim3){gx, gy, gz}, (dim3){bx, by, bz}, shared);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction kernel, void **arguments, void **extra) {
    return cuLaunchKernel(kernel, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX, how->blockDimY,
                          how->blockDimZ, how->sharedMemBytes, how->hStream, arguments, extra);
}

/* What nvcc makes of kernel<<<grid, block, shared, stream>>>(...). */
static _Thread_local cudaLaunchConfig_t chevrons;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    chevrons = (cudaLaunchConfig_t){grid, block, shared, stream};
    return cudaSuccess;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = chevrons.gridDim, *block = chevrons.blockDim, *shared = chevrons.dynamicSmemBytes, *stream = chevrons.stream;
    return cudaSuccess;
}
int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return cudaSuccess; }
int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
void *__cudaRegisterFatBinary(void *binary) { return &card; }
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS, .numRegs = 32, .maxDynamicSharedSizeBytes = SHARED,
        .ptxVersion = card.capability, .binaryVersion = card.capability,
    };
    return cudaSuccess;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                           size_t shared, unsigned flags) {
    *count = resident_threads() / threads;
    return cudaSuccess;
}
SUCCEEDS(cudaFuncSetAttribute)

/* Triton's and Inductor's kernels come through the driver. */
CUresult cuModuleLoad(CUmodule *module, const char *path) { return new_handle(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return new_handle(module); }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return new_handle(kernel); }
CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction kernel, CUfunc_cache preference) { return 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { *value = 0; return 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers, CUdeviceptr pointer) {
    return 0;
}
