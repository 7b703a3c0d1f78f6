// Lets subclasses of torch's classes pass in Python for the classes themselves.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// Without this, pybind11 would fall back to the declared type, and torch's isinstance checks fail.
template <typename Bound, typename... Subclasses>
void present_as() {
  auto* info = py::detail::get_type_info(typeid(Bound));
  py::detail::with_internals([&](auto& internals) {
    ((internals.registered_types_cpp[std::type_index(typeid(Subclasses))] = info), ...);
  });
}

}  // namespace rankgroups
