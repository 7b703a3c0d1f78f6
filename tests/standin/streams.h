// The device's streams. Work is only enqueued, and runs in order as soon as it can.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

// Is tried again and again, under the streams' lock, until it returns true. It must not block.
using Task = std::function<bool()>;

void enqueue(cudaStream_t stream, Task task);
// Blocks until the condition holds, which is tested under the streams' lock.
void await_streams(const std::function<bool()>& condition);
// Blocks until all that has been enqueued so far has ended.
void await_device();
