// As much of the CUDA driver as Triton's launcher calls. It runs nothing, and refuses what the real one would.
#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { SHARED_WITHOUT_ASKING = 48 << 10, MOST_THREADS = 1024, MOST_IN_Y_AND_Z = 65535 };

typedef struct {
  int multiprocessors, shared_memory;
} Gpu;

// A module holds one kernel, so this stands for both.
typedef struct {
  Gpu gpu;
  int shared_allowed;
} Kernel;

Gpu stub_gpu;  // set from Python
long stub_launches;
static const char* cause = "";

static CUresult refuse(const char* why) {
  cause = why;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = cause;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)&stub_gpu;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// A device's number is its compute capability.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? device / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? device % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? stub_gpu.multiprocessors
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? stub_gpu.shared_memory
                                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (memcmp(image, ELFMAG, SELFMAG) || ((const Elf64_Ehdr*)image)->e_machine != EM_CUDA) return refuse("not a cubin");
  Kernel* kernel = malloc(sizeof(Kernel));
  *kernel = (Kernel){stub_gpu, SHARED_WITHOUT_ASKING};
  *module = (CUmodule)kernel;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  free(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  Kernel* kernel = (Kernel*)function;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return refuse("unknown attribute");
  if (value > kernel->gpu.shared_memory) return refuse("more shared memory than the GPU has");
  kernel->shared_allowed = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters, void** extra) {
  if (launch->gridDimX > INT32_MAX || launch->gridDimY > MOST_IN_Y_AND_Z || launch->gridDimZ > MOST_IN_Y_AND_Z)
    return refuse("the grid is too large");
  if (launch->blockDimX * launch->blockDimY * launch->blockDimZ > MOST_THREADS) return refuse("too many threads");
  if (launch->sharedMemBytes > ((Kernel*)function)->shared_allowed) return refuse("too much shared memory");
  ++stub_launches;
  return CUDA_SUCCESS;
}

// These have nothing to do. The pointer that is asked about is also where the answer goes.
CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr pointer) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

// Triton links against these, and calls them only where there is no context or for features that we do not use.
CUresult cuCtxSetCurrent(CUcontext context) { return refuse(__func__); }
CUresult cuCtxGetDevice(CUdevice* device) { return refuse(__func__); }
CUresult cuCtxGetLimit(size_t* value, CUlimit limit) { return refuse(__func__); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return refuse(__func__); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return refuse(__func__); }
CUresult cuDriverGetVersion(int* version) { return refuse(__func__); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return refuse(__func__); }
