/* The functions of CUDA's libraries that must do more than report success. `libraries.py` generates the
   rest. Device memory is the host's, so copies are real. A kernel is noted by name, and computes nothing. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CREATES_A_HANDLE(name) int name(void **handle) { static char object[64]; *handle = object; return 0; }
#define WRITES(name, value) int name(int *result) { *result = value; return 0; }
#define DESCRIBES_AN_ERROR(name) const char *name(void) { return "an error of the stand-in"; }

#ifdef LIBCUDA
/* NVIDIA's bindings ask for each function by name, and get it from `driver.py`. */
void *(*stand_in_find)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = stand_in_find ? stand_in_find(name) : 0;
    if (status) *status = !*function;
    return 0;
}
CREATES_A_HANDLE(cuCtxGetCurrent)
#endif

#ifdef LIBCUBLAS
CREATES_A_HANDLE(cublasCreate_v2)
DESCRIBES_AN_ERROR(cublasGetStatusName)
DESCRIBES_AN_ERROR(cublasGetStatusString)
#endif

#ifdef LIBCUBLASLT
CREATES_A_HANDLE(cublasLtCreate)
#endif

#ifdef LIBCUDNN
CREATES_A_HANDLE(cudnnCreate)
CREATES_A_HANDLE(cudnnCreateTensorDescriptor)
CREATES_A_HANDLE(cudnnCreateReduceTensorDescriptor)
DESCRIBES_AN_ERROR(cudnnGetErrorString)
/* Too old for cuDNN's own attention, whose planner has no stand-in. */
size_t cudnnGetVersion(void) { return 90000; }
size_t cudnnGetCudartVersion(void) { return 13000; }
int cudnnGetReductionIndicesSize(void *handle, void *how, void *from, void *to, size_t *size) { return *size = 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *from, void *to, size_t *size) { return *size = 0; }
#endif

#ifdef LIBCUDART
enum { PAGE = 4096, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3, OUT_OF_MEMORY = 2, MAX_KERNELS = 1 << 17 };

/* `libraries.py` writes and reads these. */
char stand_in_properties[1008];
size_t stand_in_largest_allocation;
int stand_in_attributes[256], stand_in_kernel_count;
const char *stand_in_kernel_names[MAX_KERNELS];
char stand_in_was_launched[MAX_KERNELS];
/* During a capture nothing runs, and the rest count what a graph cannot hold. */
int stand_in_is_capturing, stand_in_allocations, stand_in_waits, stand_in_uses_of_the_host;

static const void *kernels[MAX_KERNELS];
static __thread const char *last_launched = "";

static int allocate(void **address, size_t size) {
    char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    stand_in_allocations++;
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    *(size_t *)start = PAGE + size;
    *address = start + PAGE;
    return 0;
}

static int release(char *address) { return address ? munmap(address - PAGE, *(size_t *)(address - PAGE)) : 0; }

static int launch(const void *kernel) {
    for (int index = 0; index < stand_in_kernel_count; index++) {
        if (kernels[index] != kernel) continue;
        stand_in_was_launched[index] = 1;
        last_launched = stand_in_kernel_names[index];
        break;
    }
    return 0;
}

int cudaMalloc(void **address, size_t size) {
    return size > stand_in_largest_allocation ? OUT_OF_MEMORY : allocate(address, size);
}
int cudaMallocHost(void **address, size_t size) { return allocate(address, size); }
int cudaHostAlloc(void **address, size_t size) { return allocate(address, size); }
int cudaFree(void *address) { return release(address); }
int cudaFreeHost(void *address) { return release(address); }
int cudaMemset(void *address, int value, size_t size) { memset(address, value, size); return 0; }
int cudaMemsetAsync(void *address, int value, size_t size) {
    return stand_in_is_capturing ? 0 : cudaMemset(address, value, size);
}
int cudaMemcpy(void *to, const void *from, size_t size) { stand_in_waits++; memmove(to, from, size); return 0; }
int cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size) { return cudaMemset(to, 0, size); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    stand_in_uses_of_the_host += direction != DEVICE_TO_DEVICE;
    if (stand_in_is_capturing) return 0;
    /* NonZero sizes its output by the total of a scan, which nothing has computed. */
    if (direction == DEVICE_TO_HOST && size == sizeof(int) && strstr(last_launched, "DeviceScan"))
        return cudaMemset(to, 0, size);
    memmove(to, from, size);
    return 0;
}

#define WAITS(name) int name(void) { stand_in_waits++; return 0; }
WAITS(cudaDeviceSynchronize)
WAITS(cudaEventSynchronize)
WAITS(cudaStreamSynchronize)

void *__cudaRegisterFatBinary(void) { static void *binary; return &binary; }
void __cudaRegisterFunction(void *binary, const void *kernel, const char *device_function, const char *name) {
    if (stand_in_kernel_count == MAX_KERNELS) abort();
    kernels[stand_in_kernel_count] = kernel;
    stand_in_kernel_names[stand_in_kernel_count++] = name;
}
int __cudaGetKernel(const void **handle, const void *kernel) { *handle = kernel; return 0; }
int __cudaLaunchKernel(const void *kernel) { return launch(kernel); }
int cudaLaunchKernel(const void *kernel) { return launch(kernel); }
int cudaLaunchKernelExC(void *configuration, const void *kernel) { return launch(kernel); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    stand_in_uses_of_the_host++;
    function(data);
    return 0;
}

int cudaGetDeviceProperties(void *properties) { return cudaMemcpy(properties, stand_in_properties, sizeof stand_in_properties); }
int cudaDeviceGetAttribute(int *value, int attribute) { *value = stand_in_attributes[attribute]; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = (size_t)80 << 30; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = stand_in_is_capturing; return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }

struct FunctionAttributes { size_t shared, constant, local; int max_threads, registers, ptx_version, binary_version; };
int cudaFuncGetAttributes(struct FunctionAttributes *attributes) {
    enum { MAJOR = 75, MINOR = 76 };
    int version = 10 * stand_in_attributes[MAJOR] + stand_in_attributes[MINOR];
    *attributes = (struct FunctionAttributes){.max_threads = 1024, .ptx_version = version, .binary_version = version};
    return 0;
}

static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = succeed;
    if (status) *status = 0;
    return 0;
}

WRITES(cudaGetDeviceCount, 1)
WRITES(cudaGetDevice, 0)
WRITES(cudaDriverGetVersion, 13000)
WRITES(cudaRuntimeGetVersion, 13000)
WRITES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
CREATES_A_HANDLE(cudaStreamCreate)
CREATES_A_HANDLE(cudaStreamCreateWithFlags)
CREATES_A_HANDLE(cudaStreamCreateWithPriority)
CREATES_A_HANDLE(cudaEventCreate)
CREATES_A_HANDLE(cudaEventCreateWithFlags)
DESCRIBES_AN_ERROR(cudaGetErrorName)
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : cudaGetErrorName(); }
#endif
