// A stand-in for the CUDA runtime and driver, for LD_PRELOAD. Device memory is host memory, and
// kernels do nothing: fill tensors on the CPU and copy them over. streams.cpp has the streams.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "streams.h"

// What the communicators hold.
std::atomic<size_t> used_memory = 0;

namespace {

constexpr size_t kMemory = size_t{16} << 30;

thread_local int current_device = 0;
// A bit for each device that has a context.
std::atomic<unsigned> contexts = 0;

// Which of the host's eight GPUs each device is.
std::vector<int> visible_gpus() {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream text(listed ? listed : "0,1,2,3,4,5,6,7");
  std::vector<int> gpus;
  for (std::string gpu; std::getline(text, gpu, ',');) {
    gpus.push_back(std::stoi(gpu));
  }
  return gpus;
}

int visible_devices() { return std::ssize(visible_gpus()); }

// As in CUDA, most calls open a context on the thread's current device.
cudaError_t open_context() {
  contexts |= 1u << current_device;
  return cudaSuccess;
}

template <class Result>
cudaError_t answer(Result* out, Result value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

// These take their symbol from a label, so that they need not repeat the headers' signatures, which
// differ between versions of CUDA. The C calling convention lets a callee ignore later arguments.
#define STAND_IN(symbol, ...)                      \
  int stand_in_##symbol(__VA_ARGS__) asm(#symbol); \
  int stand_in_##symbol(__VA_ARGS__)
#define DOES_NOTHING(symbol) \
  STAND_IN(symbol) { return 0; }
#define OPENS_A_CONTEXT(symbol) \
  STAND_IN(symbol) { return open_context(); }
#define GIVES_A_HANDLE(symbol)                \
  STAND_IN(symbol, uintptr_t* handle) {       \
    open_context();                           \
    return answer(handle, next_handle += 64); \
  }
#define IS_NOT_CAPTURING(symbol) \
  STAND_IN(symbol, void*, int* status) { return answer(status, 0); }

static std::atomic<uintptr_t> next_handle{4096};

DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(cuInit)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
OPENS_A_CONTEXT(__cudaLaunchKernel)
OPENS_A_CONTEXT(cudaLaunchKernel)
GIVES_A_HANDLE(cudaEventCreateWithFlags)
GIVES_A_HANDLE(cudaStreamCreateWithFlags)
GIVES_A_HANDLE(cudaStreamCreateWithPriority)
IS_NOT_CAPTURING(cudaStreamGetCaptureInfo)
IS_NOT_CAPTURING(cudaStreamIsCapturing)

STAND_IN(cudaEventElapsedTime, float* milliseconds) { return answer(milliseconds, 0.0f); }

STAND_IN(cuCtxGetCurrent, uintptr_t* handle) { return answer(handle, uintptr_t{64}); }

STAND_IN(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, static_cast<int>(contexts >> device & 1));
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, visible_devices()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 0); }

cudaError_t cudaDeviceSynchronize() {
  await_device();
  return open_context();
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) {
    return cudaErrorInvalidDevice;
  }
  current_device = device;
  return open_context();
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:a%d:00.0", visible_gpus().at(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->totalGlobalMem = kMemory;
  properties->warpSize = 32;
  properties->multiProcessorCount = 2;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  open_context();
  *free = kMemory - used_memory;
  return answer(total, kMemory);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  open_context();
  return answer(memory, std::calloc(bytes, 1));
}

cudaError_t cudaFree(void* memory) {
  if (memory) {
    await_device();
  }
  std::free(memory);
  return open_context();
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
