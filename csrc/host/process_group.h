// Wraps backends in the ProcessGroup that torch.distributed hands around.
#pragma once

#include "driver.h"
#include "gloo/address_book.h"
#include "group/versioned.h"
#include "host/python.h"
#include "nccl_maker.h"

namespace rankgroups {

// Each kind of device that a group serves, with its backend's type. The last one's is the default.
struct Served {
  std::vector<std::pair<at::Device, BackendType>> bindings;

  bool has(BackendType type) const;
};

struct NcclSpec {
  NcclMakerPtr maker;
  // How long to wait for its ids.
  Millis peer_timeout;
  // Whether it is initialised at first use. Its members then call the roll, if they all can.
  bool is_lazy;
  CallTheRoll roll_call;
  // Where a lazy one had connected before it was suspended, and so connects now.
  std::optional<at::Device> reconnects_on;
  // For a class that would connect if it were told its device.
  bool hides_device;
  // It is filled here, unless it is that of an earlier group.
  CommunicatorPtr communicator;
  bool is_shared;
  // Whether torch would have connected it at once.
  bool is_deferred;
  // If not empty, what members must agree on before they go on.
  std::string agreement;
};

struct GroupSpec : GlooSpec {
  std::string description;
  Served served;
  std::optional<at::Device> device;
  std::optional<NcclSpec> nccl;
  // Takes a backend, the group's name and a store, and returns torch's checking wrapper.
  std::optional<Callback> wrap;
};

// Opens the store for NCCL's ids: those of the whole group, or of a pair of its ranks such as
// "0:2".
using Ids = std::function<StorePtr(const std::string& pair, int index)>;

// `gloo` is connected already, if the group has it. NCCL's init blocks here unless it is lazy.
GroupPtr assemble(const GroupSpec& spec, const StorePtr& store, BackendPtr gloo, const Ids& ids,
                  std::atomic<bool>& needs_its_thread);

// Makes a group that has only placeholders. `Group::start_released` takes the last two arguments.
GroupPtr assemble_released(const GroupSpec& spec, const StorePtr& store, std::string reason,
                           std::function<void()> before_use);

}  // namespace rankgroups
