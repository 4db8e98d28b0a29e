// A CUDA driver and runtime for one H100 whose kernels only count themselves.
// Every function that torch or Triton imports, and that is not here, is built as `return 0`.
#include <driver_types.h>
#include <string.h>
#include <sys/mman.h>

#define GIVES(name, type, value) \
  int name(type *out) { *out = value; return 0; }

// What a benchmark or a test reads.
long launches;  // kernels, matmuls and graphs that the host sent off
long replays;   // the graphs among them
long captured;  // kernels that were recorded into a graph instead
long escaped;   // kernels on another stream during a capture: a replay would lack them
long syncs;     // times that the host would have waited for the device

size_t copies;  // Copies of fewer bytes than this are really made.

static long handles = 4096;

// The device.

static const long MEMORY = 79L << 30;
static const int PROCESSORS = 132, SHARED_MEMORY = 232448;

GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 4)
GIVES(cudaStreamCreateWithPriority, long, handles += 8)
GIVES(cudaStreamCreateWithFlags, long, handles += 8)
GIVES(cudaEventCreateWithFlags, long, handles += 8)
GIVES(cudaEventElapsedTime, float, 0)
GIVES(cublasCreate_v2, long, 8)
GIVES(cublasLtCreate, long, 8)
GIVES(cuCtxGetCurrent, long, 8)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuModuleLoad, long, 8)
GIVES(cuModuleLoadData, long, 8)
GIVES(cuModuleGetFunction, long, 8)

int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3", .major = 9, .totalGlobalMem = MEMORY,
      .multiProcessorCount = PROCESSORS, .warpSize = 32, .l2CacheSize = 50 << 20,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = SHARED_MEMORY, .sharedMemPerMultiprocessor = 233472};
  return 0;
}

int cudaDeviceGetAttribute(int *out, int what) {
  *out = what == cudaDevAttrMultiProcessorCount      ? PROCESSORS
         : what == cudaDevAttrComputeCapabilityMajor ? 9
         : what == cudaDevAttrComputeCapabilityMinor ? 0
                                                     : SHARED_MEMORY;
  return 0;
}

int cuDeviceGetAttribute(int *out, int what) { return cudaDeviceGetAttribute(out, what); }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -5, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = 1, 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}

int cuFuncGetAttribute(int *out, int what) {
  enum { THREADS = 0, REGISTERS = 4 };
  return *out = what == THREADS ? 1024 : what == REGISTERS ? 32 : 0, 0;
}

int cublasLtMatmulAlgoGetHeuristic(long handle, long operation, long a, long b, long c, long d,
                                   long preference, int wanted, long results, int *found) {
  return *found = 1, 0;
}

// Graph capture. As on a real GPU, waiting for the device during a capture is an error.

static void *capturing;  // the stream; never the default one, which is null
static unsigned long long capture_id;

int cudaStreamBeginCapture(void *stream) { return capturing = stream, capture_id++, 0; }
int cudaStreamEndCapture(void *stream, long *graph) { return capturing = 0, *graph = handles += 8, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = stream && stream == capturing, 0; }
int cudaGraphGetNodes(long graph, void *nodes, size_t *count) { return *count = 1, 0; }
int cudaGraphLaunch() { return launches++, replays++, 0; }
GIVES(cudaGraphInstantiate, long, handles += 8)
GIVES(cudaGraphInstantiateWithFlags, long, handles += 8)

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, long *graph) {
  if (id) *id = capture_id;
  if (graph) *graph = 8;
  return cudaStreamIsCapturing(stream, status);
}

static int wait_for_device(void) {
  return capturing ? cudaErrorStreamCaptureUnsupported : (syncs++, 0);
}

// torch relaxes the capture's mode to wait for another stream, which is allowed.
static __thread int capture_mode;

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = capture_mode;
  return capture_mode = *mode, *mode = before, 0;
}

int cudaStreamSynchronize(void *stream) {
  int is_allowed = capturing && stream != capturing && capture_mode == cudaStreamCaptureModeRelaxed;
  return is_allowed ? 0 : wait_for_device();
}
int cudaDeviceSynchronize() { return wait_for_device(); }
int cudaEventSynchronize() { return wait_for_device(); }

// Kernels.

static int launch(void *stream) {
  ++*(!capturing ? &launches : stream == capturing ? &captured : &escaped);
  return 0;
}

static __thread void *configured_stream, *cublas_stream;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  return configured_stream = stream, 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  return *stream = configured_stream, 0;
}
int cudaLaunchKernel(void *f, dim3 grid, dim3 block, void *args, size_t shared, void *stream) {
  return launch(stream);
}
int __cudaLaunchKernel(void *f, dim3 grid, dim3 block, void *args, size_t shared, void *stream) {
  return launch(stream);
}
int cuLaunchKernel(void *f, int x, int y, int z, int i, int j, int k, int shared, void *stream) {
  return launch(stream);
}
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch(config->stream); }
int cuLaunchKernelEx(struct { int sizes[7]; void *stream; } *config) { return launch(config->stream); }
int cublasSetStream_v2(long handle, void *stream) { return cublas_stream = stream, 0; }
int cublasGemmEx() { return launch(cublas_stream); }
int cublasGemmStridedBatchedEx() { return launch(cublas_stream); }
int cublasLtMatmul(long handle, long operation, long alpha, long a, long a_layout, long b,
                   long b_layout, long beta, long c, long c_layout, long d, long d_layout,
                   long algorithm, long workspace, long workspace_size, void *stream) {
  return launch(stream);
}

// Memory. Pages that are never touched cost nothing.

int cudaMalloc(void **out, size_t size) {
  *out = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *out == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}

static struct { char *start, *end; } pinned[1 << 16];
static long pinned_count;

int cudaHostRegister(char *start, size_t size) {
  long own = __atomic_fetch_add(&pinned_count, 1, __ATOMIC_RELAXED);
  return pinned[own].start = start, pinned[own].end = start + size, 0;
}

int cudaHostAlloc(void **out, size_t size) {
  return cudaMalloc(out, size) ?: cudaHostRegister(*out, size);
}

int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = MEMORY, 0; }
int cudaMemsetAsync(void *to, int value, size_t size, void *stream) { return launch(stream); }
int cuPointerGetAttribute(long *out, int what, long pointer) { return *out = pointer, 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *pointer) {
  memset(out, 0, sizeof *out);
  for (long i = 0; i < pinned_count; i++)
    if (pinned[i].start <= pointer && pointer < pinned[i].end) out->type = cudaMemoryTypeHost;
  return 0;
}

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
  if (size < copies) memmove(to, from, size);
  else if (size < 1 << 20 && kind == cudaMemcpyDeviceToHost) memset(to, 0, size);  // the host reads zeros
  return launch(stream);
}
