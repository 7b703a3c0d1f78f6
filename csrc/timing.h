// How often the C++ looks again at what cannot wake it. The lengths of time that a call goes by are
// in rust/core/src/timing.rs.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// Between looks at an on-demand group's awaited connections.
constexpr Millis kLook{20};
// Most of them come before a probe would be worth its read of the peer's address.
constexpr Millis kProbeAfter{50};
constexpr Millis kSignalCheck{100};
// The longest pause between reads of an address that has yet to come.
constexpr Millis kAddressPoll{100};
// After this long, a read of the store is repeated on a new connection.
constexpr Millis kSlowRead{500};

// How long an abort waits for threads that are starting an operation on NCCL.
constexpr Millis kLeaveNccl{100};
// How long gloo's workers get to fail their collectives, once their connections are closed.
constexpr std::chrono::milliseconds kWorkersFail{500};

}  // namespace rankgroups
