// Several of gloo's addresses, or of NCCL's ids, as one store value in the driver's format.
#pragma once

#include "driver.h"

namespace rankgroups {

using Entries = std::unordered_map<std::string, Bytes>;

// Empty if there are no entries.
std::string pack(const Entries& entries);

// Reads the value at the start of `bytes`. A damaged one gives nothing.
std::optional<Entries> unpack(std::string_view bytes);

}  // namespace rankgroups
