// How much device memory something takes.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include "torch_compat.h"

namespace rankgroups {

// The figure is the whole GPU's, so it includes what other threads and processes take meanwhile.
class MemoryMeter {
 public:
  // Without a device it takes the current GPU.
  explicit MemoryMeter(std::optional<at::Device> device)
      : device_(device.value_or(at::kCUDA)), before_(free_bytes()) {}

  std::optional<int64_t> taken() const {
    const auto now = free_bytes();
    return before_ && now ? std::optional(std::max<int64_t>(*before_ - *now, 0)) : std::nullopt;
  }

 private:
  // This module does not link the GPU's runtime, which torch has loaded.
  std::optional<int64_t> free_bytes() const {
    using Ask = int (*)(size_t*, size_t*);
    static void* const cuda = dlsym(RTLD_DEFAULT, "cudaMemGetInfo");
    static const auto ask =
        reinterpret_cast<Ask>(cuda ? cuda : dlsym(RTLD_DEFAULT, "hipMemGetInfo"));
    const c10::DeviceGuard guard(device_);
    size_t free = 0, total = 0;
    return ask && ask(&free, &total) == 0 ? std::optional<int64_t>(free) : std::nullopt;
  }

  const at::Device device_;
  const std::optional<int64_t> before_;
};

}  // namespace rankgroups
