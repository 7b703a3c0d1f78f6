// The variables that NCCL reads at each init.
#pragma once

#include <unistd.h>

#include <map>
#include <optional>
#include <string>

namespace rankgroups {

using Environment = std::map<std::string, std::string>;

inline Environment nccl_environment() {
  Environment found;
  for (char** entry = environ; entry && *entry; ++entry) {
    if (const std::string_view text = *entry; text.starts_with("NCCL_")) {
      const auto split = text.find('=');
      found.emplace(text.substr(0, split), text.substr(split + 1));
    }
  }
  return found;
}

// Gives the process these variables for as long as it lives. It changes only those that differ.
class WithEnvironment {
 public:
  explicit WithEnvironment(const std::optional<Environment>& wanted)
      : before_(wanted ? nccl_environment() : Environment()),
        wanted_(wanted.value_or(Environment())) {
    change(before_, wanted_);
  }
  WithEnvironment(const WithEnvironment&) = delete;
  ~WithEnvironment() { change(wanted_, before_); }

 private:
  static void change(const Environment& from, const Environment& to) {
    for (const auto& [name, value] : from) {
      if (!to.contains(name)) {
        unsetenv(name.c_str());
      }
    }
    for (const auto& [name, value] : to) {
      if (!from.contains(name) || from.at(name) != value) {
        setenv(name.c_str(), value.c_str(), 1);
      }
    }
  }

  const Environment before_, wanted_;
};

}  // namespace rankgroups
