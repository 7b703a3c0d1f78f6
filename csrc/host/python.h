// Python's objects, on threads that do not hold the GIL.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "torch_compat.h"

namespace rankgroups {

// For a thread that may have outlived the interpreter, before anything that could take the GIL.
inline void sleep_if_python_has_ended() {
  while (!Py_IsInitialized() && syscall(SYS_gettid) != getpid()) {
    pause();
  }
}

// Any thread may copy it, call it or drop it.
class Callback {
 public:
  explicit Callback(py::object function) : function_(new py::object(std::move(function)), drop) {}

  template <class Result>
  Result call(auto&&... arguments) const {
    sleep_if_python_has_ended();
    py::gil_scoped_acquire gil;
    return (*function_)(arguments...).template cast<Result>();
  }

 private:
  static void drop(py::object* function) {
    if (Py_IsInitialized()) {
      py::gil_scoped_acquire gil;
      delete function;
    }
  }

  std::shared_ptr<py::object> function_;
};

}  // namespace rankgroups
