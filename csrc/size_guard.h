// c10d has no stable ABI, and a module built against other headers can load and then crash.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

// Fails the import unless torch compiled each class to the size that it has here.
template <class... Classes>
void require_same_sizes() {
  auto require = [](const std::type_info& type, size_t ours) {
    const auto* bound = py::detail::get_type_info(type);
    if (bound == nullptr) {
      throw py::import_error(c10::str("torch does not expose ", c10::demangle(type.name())));
    }
    if (bound->type_size != ours) {
      throw py::import_error(c10::str(c10::demangle(type.name()), " has ", bound->type_size,
                                      " bytes in torch but ", ours, " by the headers used"));
    }
  };
  (require(typeid(Classes), sizeof(Classes)), ...);
}

}  // namespace rankgroups
