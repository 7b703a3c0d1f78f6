// A libnvidia-ml.so.1 for the stand-in's eight GPUs, which have no link between them.
#include <cstdint>
#include <cstdio>

namespace {

constexpr int kNotSupported = 3, kNoPeerToPeer = 5;

template <class Value>
int answer(Value* out, auto value) {
  *out = static_cast<Value>(value);
  return 0;
}

}  // namespace

// A GPU's handle is its index plus one.
extern "C" {

int nvmlInit() { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString() { return "an error of the stand-in for NVML"; }
int nvmlDeviceGetCount(unsigned* count) { return answer(count, 8); }
int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* gpu) { return answer(gpu, index + 1); }
int nvmlDeviceGetIndex(uintptr_t gpu, unsigned* index) { return answer(index, gpu - 1); }
int nvmlDeviceGetNvLinkCapability() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo() { return kNotSupported; }
int nvmlDeviceGetNvLinkState() { return kNotSupported; }
// torch asks by these names.
int nvmlInit_v2() { return nvmlInit(); }
int nvmlDeviceGetCount_v2(unsigned* count) { return nvmlDeviceGetCount(count); }

int nvmlDeviceGetHandleByPciBusId(const char* bus, uintptr_t* gpu) {
  unsigned number = 0;
  std::sscanf(bus, "%*x:%x", &number);
  return answer(gpu, number % 16 + 1);
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t, int* major, int* minor) {
  *major = 8;
  return answer(minor, 0);
}

int nvmlDeviceGetP2PStatus(uintptr_t, uintptr_t, int, int* status) {
  return answer(status, kNoPeerToPeer);
}

}  // extern "C"
