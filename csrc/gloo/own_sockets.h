// Keeps our sockets out of forked children, such as a DataLoader's workers. One that a child held
// would stay open after this process had closed it, and its peer would go on waiting.
//
// A socket of ours is known by its receive timeout, which is `kForever`. gloo gives it to each
// pair's socket, and a listener passes it on to those that it accepts.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

void mark_as_ours(int socket);
// Returns its descriptor, if this process has such a listener.
std::optional<int> mark_listener_at(const sockaddr_storage& address);

// From now on, a forked child replaces each of ours with one that leads nowhere.
void close_ours_in_children();

// It counts no further than `enough`.
size_t free_descriptors(size_t enough);

// gloo aborts the process if it has no descriptor for a connection that it accepts.
void require_free_descriptors(size_t count);

}  // namespace rankgroups
