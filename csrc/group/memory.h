// What is asked of the GPU itself: how much memory something takes, and when its work has ended.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include "torch_compat.h"

namespace rankgroups {

// Without an index it takes the current GPU. This module does not link the GPU's runtime, which
// torch has loaded.
inline std::optional<int64_t> free_memory(at::Device device) {
  using Ask = int (*)(size_t*, size_t*);
  static void* const cuda = dlsym(RTLD_DEFAULT, "cudaMemGetInfo");
  static const auto ask = reinterpret_cast<Ask>(cuda ? cuda : dlsym(RTLD_DEFAULT, "hipMemGetInfo"));
  const c10::DeviceGuard guard(device);
  size_t free = 0, total = 0;
  return ask && ask(&free, &total) == 0 ? std::optional<int64_t>(free) : std::nullopt;
}

inline void await_device(at::Device device) {
  c10::impl::getDeviceGuardImpl(device.type())->synchronizeDevice(device.index());
}

// The figure is the whole GPU's, so it includes what other threads and processes take meanwhile.
class MemoryMeter {
 public:
  explicit MemoryMeter(std::optional<at::Device> device)
      : device_(device.value_or(at::kCUDA)), before_(free_memory(device_)) {}

  std::optional<int64_t> taken() const {
    const auto now = free_memory(device_);
    return before_ && now ? std::optional(std::max<int64_t>(*before_ - *now, 0)) : std::nullopt;
  }

 private:
  const at::Device device_;
  const std::optional<int64_t> before_;
};

}  // namespace rankgroups
