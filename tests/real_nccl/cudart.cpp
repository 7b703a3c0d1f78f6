// The libcudart.so.11.0 that NCCL 2.14.3 links. It depends on the stand-in, so the calls that are
// missing here go there, and NCCL and torch see the same devices and contexts.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kInvalidDevice = 101, kNotSupported = 801;
// CUDA 11's cudaDevAttrComputeCapabilityMajor, and the place of cudaDeviceProp::major.
constexpr int kMajorAttribute = 75, kMajorOffset = 360;
constexpr int kMajor = 8;

thread_local bool is_comm_id_hidden = false;

// NCCL spins on its sockets, which starves the other ranks where they outnumber the cores.
long after_a_nap_if_idle(int socket, long result) {
  if (result < 0 && errno == EAGAIN) {
    pollfd readable{socket, POLLIN, 0};
    poll(&readable, 1, 2);
    errno = EAGAIN;
  }
  return result;
}

}  // namespace

#define RETURNS(status, function) \
  int function() { return status; }

extern "C" {

int cudaGetDeviceCount(int* count);
int cudaDeviceGetPCIBusId(char* text, int length, int device);

RETURNS(0, __cudaRegisterFatBinary)
RETURNS(0, __cudaRegisterFatBinaryEnd)
RETURNS(0, __cudaRegisterFunction)
RETURNS(0, __cudaRegisterVar)
RETURNS(0, __cudaUnregisterFatBinary)
RETURNS(0, cudaDeviceSetLimit)
RETURNS(0, cudaEventCreate)
RETURNS(0, cudaFuncGetAttributes)
RETURNS(0, cudaFuncSetAttribute)
RETURNS(0, cudaHostRegister)
RETURNS(0, cudaHostUnregister)
RETURNS(kNotSupported, cudaDeviceEnablePeerAccess)
RETURNS(kNotSupported, cudaIpcCloseMemHandle)
RETURNS(kNotSupported, cudaIpcGetMemHandle)
RETURNS(kNotSupported, cudaIpcOpenMemHandle)
RETURNS(kNotSupported, cudaLaunchHostFunc)
RETURNS(kNotSupported, cudaPointerGetAttributes)

const char* cudaGetErrorString(int) { return "an error of the stand-in for CUDA"; }

int cudaHostGetDevicePointer(void** on_device, void* on_host) {
  *on_device = on_host;
  return 0;
}

int cudaMemcpy(void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return 0;
}

int cudaDeviceCanAccessPeer(int* can) {
  *can = 0;
  return 0;
}

int cudaDeviceGetAttribute(int* value, int attribute) {
  *value = attribute == kMajorAttribute ? kMajor : 0;
  return 0;
}

int cudaGetDeviceProperties(char* properties) {
  std::memset(properties, 0, kMajorOffset + 2 * sizeof(int));
  std::memcpy(properties + kMajorOffset, &kMajor, sizeof kMajor);
  return 0;
}

int cudaDeviceGetByPCIBusId(int* device, const char* wanted) {
  int count = 0;
  cudaGetDeviceCount(&count);
  for (*device = 0; *device < count; ++*device) {
    char bus[32];
    cudaDeviceGetPCIBusId(bus, sizeof bus, *device);
    if (strcasecmp(bus, wanted) == 0) {
      return 0;
    }
  }
  return kInvalidDevice;
}

void hide_comm_id(bool hidden) { is_comm_id_hidden = hidden; }

char* getenv(const char* name) noexcept {
  const bool hidden = is_comm_id_hidden && std::strcmp(name, "NCCL_COMM_ID") == 0;
  return hidden ? nullptr : secure_getenv(name);
}

ssize_t recv(int socket, void* buffer, size_t bytes, int flags) {
  return after_a_nap_if_idle(socket, recvfrom(socket, buffer, bytes, flags, nullptr, nullptr));
}

int accept(int socket, sockaddr* peer, socklen_t* length) {
  return after_a_nap_if_idle(socket, accept4(socket, peer, length, 0));
}

}  // extern "C"
