// Lets a backend of the newer class be aborted side by side with its parent and its siblings.
//
// torch calls NCCL under a lock that a split shares with its parent. An abort holds that lock while
// it waits for the whole device, and so would keep a stuck relative from being aborted.
#pragma once

#include <cstring>

#include "nccl_maker.h"

namespace rankgroups {
namespace {

// An explicit instantiation may name a private member.
auto api_member();
template <auto Member>
struct ExposingApi {
  friend auto api_member() { return Member; }
};
template struct ExposingApi<&NcclBackend::nccl_api_>;

void give_own_lock(const BackendPtr& backend) {
  // torch does not export this class. It holds nothing but the lock, so its table of methods and a
  // new lock make another.
  struct Api {
    const void* methods;
    std::mutex lock;
  };
  auto* own = dynamic_cast<NcclBackend*>(backend.get());
  if (!own || sizeof(Api) != sizeof(c10d::nccl2::DefaultNcclApi)) {
    return;
  }
  auto& api = own->*api_member();
  const auto* current = own->getNcclApi();
  if (api.use_count() > 1 && std::strstr(typeid(*current).name(), "DefaultNcclApi")) {
    auto* fresh = new Api;
    std::memcpy(&fresh->methods, static_cast<void*>(api.get()), sizeof fresh->methods);
    // Another thread may be inside the old one.
    api = {reinterpret_cast<c10d::nccl2::NcclApi*>(fresh),
           [fresh, old = api](void*) { delete fresh; }};
  }
}

}  // namespace
}  // namespace rankgroups
