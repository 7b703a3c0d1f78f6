#include "gloo/devices.h"

#include <unistd.h>

namespace rankgroups {
namespace {

struct SharedDevices {
  std::mutex mutex;
  // A forked child has the pointers but not the threads.
  pid_t owner = 0;
  Listen listen;
  std::vector<std::weak_ptr<gloo::transport::Device>> devices;
};

SharedDevices& shared() {
  // Never destroyed: a stranded constructor may outlive static destructors.
  static auto* instance = new SharedDevices;
  return *instance;
}

}  // namespace

Devices new_devices(const Listen& listen, bool on_demand) {
  using c10d::ProcessGroupGloo;
  Devices devices;
  for (const auto& interface : listen.interfaces) {
    devices.push_back(ProcessGroupGloo::createDeviceForInterface(interface, on_demand));
  }
  if (devices.empty()) {
    devices.push_back(listen.address.empty()
                          ? ProcessGroupGloo::createDefaultDevice(on_demand)
                          : ProcessGroupGloo::createDeviceForHostname(listen.address, on_demand));
  }
  return devices;
}

Devices shared_devices(const Listen& listen) {
  auto& cache = shared();
  std::lock_guard lock(cache.mutex);
  Devices devices;
  if (cache.owner == getpid() && cache.listen == listen) {
    for (const auto& weak : cache.devices) {
      if (auto device = weak.lock()) {
        devices.push_back(std::move(device));
      }
    }
  }
  if (devices.empty() || devices.size() != cache.devices.size()) {
    devices = new_devices(listen, /*on_demand=*/false);
    cache.owner = getpid();
    cache.listen = listen;
    cache.devices.assign(devices.begin(), devices.end());
  }
  return devices;
}

}  // namespace rankgroups
