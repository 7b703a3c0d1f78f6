// The store that an NCCL backend exchanges its ids through.
#pragma once

#include <functional>

#include "torch_compat.h"

namespace rankgroups {

// Returns the store for a communicator's ids, once its members have met. `pair` is empty, or names
// two group ranks as "1:3" for the communicator that torch makes for their sends.
using Meet = std::function<StorePtr(const std::string& pair)>;

// Every key but an id's lies in `home`. `index` is this process's rank in the group.
StorePtr id_store(const StorePtr& home, int index, Millis peer_timeout, Meet meet);

}  // namespace rankgroups
