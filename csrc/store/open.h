// Opens torch's stores. A TCPStore then makes no reverse DNS query.
#pragma once

#include "driver.h"

namespace rankgroups {

// A server takes over the listener; without one it shares the server that this process already runs
// on that port.
StorePtr open_store(const Opening& opening);

}  // namespace rankgroups
