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

// Calls the roll before a lazy communicator's init, for all its members or for a pair of them.
// Returns the store that they have met in.
using RollCall = std::function<StorePtr(const std::string& pair)>;

struct NcclSpec {
  NcclMakerPtr maker;
  // How long to wait for its ids.
  Millis peer_timeout;
  // Whether it is initialised at first use. Its members then call the roll, if they all can.
  bool is_lazy;
  RollCall roll_call;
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

struct Ids {
  // The store for NCCL's ids: those of the whole group, or of a pair of its ranks such as "0:2".
  std::function<StorePtr(const std::string& pair, int index)> open;
  std::shared_ptr<SpentKeys> keys = nullptr;
};

// `gloo` is connected already, if the group has it. NCCL's init blocks here unless it is lazy.
GroupPtr assemble(const GroupSpec& spec, const StorePtr& store, BackendPtr gloo, const Ids& ids,
                  std::atomic<bool>& needs_its_thread);

}  // namespace rankgroups
