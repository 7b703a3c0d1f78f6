// Wraps backends in the ProcessGroup that torch.distributed hands around.
#pragma once

#include "driver.h"
#include "gloo/address_book.h"
#include "host/python.h"
#include "nccl_maker.h"

namespace rankgroups {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using BackendType = c10d::ProcessGroup::BackendType;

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
};

struct GroupSpec : GlooSpec {
  std::string description;
  Served served;
  std::optional<at::Device> device;
  std::optional<NcclSpec> nccl;
  // Takes a backend, the group's name and a store, and returns torch's checking wrapper.
  std::optional<Callback> wrap;
};

// `gloo` is connected already, if the group has it. NCCL's init exchanges its ids through `ids`,
// and blocks here unless it is lazy.
GroupPtr assemble(const GroupSpec& spec, const StorePtr& store, BackendPtr gloo,
                  const StorePtr& ids, std::atomic<bool>& needs_its_thread);

}  // namespace rankgroups
