// Releases the GIL for a call that may still be blocked when the interpreter exits.
#pragma once

#include <unistd.h>

#include "torch_compat.h"

namespace rankgroups {

// Up to Python 3.13, a thread that asks for the GIL during finalisation has its stack unwound,
// which aborts the process in pybind11's own guard. Here the thread sleeps until the exit instead.
class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;

  ~GilReleased() noexcept(false) {
    Sleeper sleeper;
    PyEval_RestoreThread(state_);
    sleeper.is_unwinding = false;
  }

 private:
  struct Sleeper {
    ~Sleeper() {
      while (is_unwinding) {
        pause();
      }
    }
    bool is_unwinding = true;
  };

  PyThreadState* const state_ = PyEval_SaveThread();
};

using NoGil = py::call_guard<GilReleased>;

}  // namespace rankgroups
