// How the host module gets an NCCL backend without linking torch's GPU libraries.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// For one communicator.
struct NcclMaker {
  static constexpr const char* kCapsule = "rankgroups.NcclMaker";

  virtual ~NcclMaker() = default;
  virtual BackendPtr create(const StorePtr& ids, int index, int size) = 0;
  // Initialises a lazy backend now.
  virtual void connect(const BackendPtr& backend, at::Device device) = 0;
  // Waits for a non-blocking init. Returns whether NCCL has kept a pointer into this thread.
  virtual bool await_init(const BackendPtr& backend) = 0;
};

using NcclMakerPtr = std::shared_ptr<NcclMaker>;

}  // namespace rankgroups
