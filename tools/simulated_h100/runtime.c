/* A CUDA runtime whose GPUs are host memory. It allocates, pins and orders; operators.py computes.
 *
 * It is loaded before torch, so torch's calls bind to these functions instead of NVIDIA's. All streams are one queue.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Range { char *start; size_t size; struct Range *next; } Range;

static int gpus;
static size_t capacity, allocated;
static char *disk;
static Range *on_gpu, *pinned;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current;

/* Shared with device.py. It counts the copies that it has queued, and is told how many of them the host waited for. */
uint64_t queued_copies;
size_t pinned_bytes;
void (*host_waited)(uint64_t copies);

void simulate(int count, size_t bytes, const char *folder) {
    gpus = count;
    capacity = bytes;
    disk = folder ? strdup(folder) : NULL;
}

/* Memory */

static void remember(Range **list, void *start, size_t size) {
    Range *range = malloc(sizeof(Range));
    pthread_mutex_lock(&lock);
    *range = (Range){start, size, *list};
    *list = range;
    pthread_mutex_unlock(&lock);
}

/* The size of the range that began there, or 0. */
static size_t forget(Range **list, void *start) {
    size_t size = 0;
    pthread_mutex_lock(&lock);
    while (*list && (*list)->start != start) list = &(*list)->next;
    Range *range = *list;
    if (range) size = range->size, *list = range->next;
    pthread_mutex_unlock(&lock);
    free(range);
    return size;
}

static int overlaps(Range **list, const char *start, size_t size) {
    pthread_mutex_lock(&lock);
    Range *range = *list;
    while (range && (start >= range->start + range->size || start + size <= range->start)) range = range->next;
    pthread_mutex_unlock(&lock);
    return range != NULL;
}

/* Pages take no room until they are written. */
static void *pages(size_t size, const char *folder) {
    int file = folder ? open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;
    int flags = MAP_NORESERVE | (folder ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
    void *start = folder && ftruncate(file, size) ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, flags, file, 0);
    if (start == MAP_FAILED) perror("The simulated H100 cannot map its memory"), abort();
    if (folder) close(file);
    else madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

cudaError_t cudaMalloc(void **start, size_t size) {
    if (allocated + size > capacity) return cudaErrorMemoryAllocation;
    allocated += size;
    remember(&on_gpu, *start = pages(size, disk), size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    size_t size = forget(&on_gpu, start);
    allocated -= size;
    if (size) munmap(start, size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = capacity - allocated;
    *total = capacity;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    if (!size) return cudaErrorInvalidValue;
    if (overlaps(&pinned, start, size)) return cudaErrorHostMemoryAlreadyRegistered;
    remember(&pinned, start, size);
    pinned_bytes += size;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    return forget(&pinned, start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
    return cudaHostRegister(*start = pages(size, NULL), size, flags);
}

cudaError_t cudaFreeHost(void *start) {
    munmap(start, forget(&pinned, start));
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    attributes->type = overlaps(&pinned, pointer, 1) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

/* Only a storage that grows is copied this way. Every copy of a tensor goes through operators.py. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    memmove(to, from, size);
    return cudaSuccess;
}

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) { *count = gpus; return cudaSuccess; }
cudaError_t cudaGetDevice(int *index) { *index = current; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }

cudaError_t cudaSetDevice(int index) {
    if (index >= gpus) return cudaErrorInvalidDevice;
    current = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated H100", .uuid.bytes = {index + 1}, .totalGlobalMem = capacity, .major = 9, .minor = 0,
        .multiProcessorCount = 132, .maxThreadsPerMultiProcessor = 2048, .warpSize = 32,
    };
    return cudaSuccess;
}

/* Streams and events. An event is the number of copies that were queued before it. */

static cudaError_t wait_for(uint64_t copies) {
    if (host_waited) host_waited(copies);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for(queued_copies); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(queued_copies); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(*(uint64_t *)event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { *(uint64_t *)event = queued_copies; return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = calloc(1, sizeof(uint64_t)); return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { *stream = malloc(1); return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -1; return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
    const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges, size_t *count
) {
    return cudaStreamIsCapturing(stream, status);
}

/* A kernel that operators.py does not replace must not pass for done. */
cudaError_t __cudaLaunchKernel(void) {
    fputs("The simulated H100 was asked to launch a real CUDA kernel.\n", stderr);
    abort();
}
