// What the caller gets in place of a work or a group of torch's.
#pragma once

#include <c10/util/FunctionRef.h>

#include <utility>

namespace rankgroups {

// torch shows its result to the program's hooks before it returns it. While this object lives,
// whichever of the two comes first on this thread makes the substitute, and both get the same one.
template <class Pointer>
class Substitute {
 public:
  explicit Substitute(c10::function_ref<Pointer(Pointer)> make)
      : make_(make), outer_(std::exchange(current_, this)) {}
  Substitute(const Substitute&) = delete;
  ~Substitute() { current_ = outer_; }

  // Outside such an object's life, it returns what it is given.
  static Pointer of(Pointer torchs) {
    if (!current_ || !torchs) {
      return torchs;
    }
    auto& made = current_->made_;
    return made ? made : made = current_->make_(std::move(torchs));
  }

 private:
  static inline thread_local Substitute* current_ = nullptr;

  const c10::function_ref<Pointer(Pointer)> make_;
  Substitute* const outer_;
  Pointer made_;
};

}  // namespace rankgroups
