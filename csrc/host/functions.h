// This module's side of driver.h.
#pragma once

#include "driver.h"

namespace rankgroups {

const Functions& driver_functions();

}  // namespace rankgroups
