// gloo devices. Each is a listening socket and an I/O thread.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

using Devices = std::vector<std::shared_ptr<gloo::transport::Device>>;

// Where to listen: on each of the interfaces, else at the address, else where torch would.
struct Listen {
  std::vector<std::string> interfaces;
  std::string address;

  bool operator==(const Listen&) const = default;
};

Devices new_devices(const Listen& listen, bool on_demand);

// The eager devices that this process's groups share. They live as long as any such group.
Devices shared_devices(const Listen& listen);

}  // namespace rankgroups
