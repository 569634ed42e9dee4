// Streams of the simulated device. Each is a thread that runs its tasks in order, and as late as it may.
//
// A task runs when something waits for it, or else after SIMGPU_LAG_MS. So code that lacks a wait reads its data too
// early every time, where on a real GPU it would do so only now and then.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <map>
#include <string>

namespace sim {

constexpr int kMostDevices = 16;

// A place in a stream: the end of its first `count` tasks. The default one has always been reached.
struct Position {
  int queue = -1;
  uint64_t count = 0;
};

int device_count();
int current_device();
void set_current_device(int device);

// The first use of a device makes its context. A process that is forked after that can use no device.
void make_context(int device);
bool has_context(int device);
bool is_bad_fork();

c10::Stream default_stream(int device);
c10::Stream current_stream(int device);
c10::Stream exchange_stream(c10::Stream stream);
c10::Stream new_stream(int device, int priority = 0);

// An exception in a task is a device-side assert: no later task runs, and every later wait raises.
void enqueue(c10::Stream stream, std::function<void()> task);
Position end_of(c10::Stream stream);
bool is_reached(Position position);
void wait_on_stream(c10::Stream stream, Position position);
void wait_on_host(Position position);
void synchronize(int device);

void count(const std::string& name, int64_t amount = 1);
std::map<std::string, int64_t> counters();
int setting(const char* variable, int fallback);

}  // namespace sim
