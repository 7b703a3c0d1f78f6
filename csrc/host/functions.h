// This module's side of driver.h.
#pragma once

#include "driver.h"
#include "group/communicator.h"

namespace rankgroups {

const Functions& driver_functions();

// Takes a `_core.FirstUse`. Only a roll call that fails takes the GIL.
CallTheRoll roll_call_of(py::handle first_use);

}  // namespace rankgroups
