// Ends the use of a gloo backend, ours or torch's, while the program may still hold it.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// Whether no collective is queued or running.
bool is_idle(c10d::ProcessGroupGloo& backend);

// Closes every connection, which fails the backend's operations here and on its peers. Returns
// whether it has come to be idle. If not, destroying it blocks until a collective's timeout.
bool hang_up(c10d::ProcessGroupGloo& backend, const std::string& reason);

// The gloo backend in which a wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL compares each collective.
// Null for any other backend.
BackendPtr checker_of(const BackendPtr& backend);

}  // namespace rankgroups
