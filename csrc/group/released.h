// The backends that groups have given up, until they are closed.
#pragma once

#include "group/communicator.h"

namespace rankgroups {

struct Released {
  // As the group held them.
  BackendPtr gloo, nccl;
  // Null unless this was the last of its groups.
  CommunicatorPtr communicator;
  std::shared_ptr<SpentKeys> keys;
  std::optional<at::Device> device;
};

// Out of any checking wrapper.
BackendPtr unwrapped(const BackendPtr& backend);
// The same. Null if it is no gloo backend.
c10d::ProcessGroupGloo* as_gloo(const BackendPtr& backend);

// Runs each on a thread of its own.
void side_by_side(const std::vector<std::function<void()>>& jobs);

// Unless it `aborts` them, NCCL's backends are shut down in turn, which waits for their other
// members. It leaves the list's items empty.
void close_all(const std::vector<std::shared_ptr<Released>>& all, bool aborts);

}  // namespace rankgroups
