// The functions by which the Rust driver and this module call each other.
#pragma once

#include <atomic>

#include "torch_compat.h"

namespace rankgroups {

// A store, a builder or an exception, while the driver holds it.
struct Handle {
  virtual ~Handle() = default;
};

}  // namespace rankgroups

#include "abi.h"

namespace rankgroups {

// The driver sets these as the module is loaded.
inline const Callbacks* callbacks = nullptr;

}  // namespace rankgroups
