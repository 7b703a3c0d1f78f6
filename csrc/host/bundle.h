// Several of gloo's keys and values, packed as one store value.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

using Entries = std::unordered_map<std::string, Bytes>;

// Empty if there are no entries.
std::string pack(const Entries& entries);

// Reads the bundle at the start of `bytes`. gloo parses its values without bounds checks, so a
// damaged bundle must stop here: it gives nothing.
std::optional<Entries> unpack(std::string_view bytes);

// For values that are mostly zeros: each run of them becomes one zero and the run's length.
Bytes squeeze(const Bytes& value);
Bytes expand(const Bytes& squeezed);

}  // namespace rankgroups
