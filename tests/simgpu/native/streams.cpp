#include "streams.h"

#include <c10/util/Exception.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// The default stream, and for each priority a pool that wraps around as torch's does.
constexpr int kPriorities = 3;
constexpr int kStreamsPerPool = 32;
constexpr int kStreamsPerDevice = 1 + kPriorities * kStreamsPerPool;
constexpr int kDefaultLagMs = 20;
constexpr uint64_t kNever = UINT64_MAX;

struct Task {
  std::function<void()> run;
  Position after;
  Clock::time_point due;
};

struct Queue {
  std::deque<Task> tasks;
  uint64_t issued = 0;
  uint64_t done = 0;
  uint64_t wanted = 0;        // something waits for this many tasks, so they run without their lag
  uint64_t wake_at = kNever;  // the least count that a sleeping thread waits for
  std::condition_variable has_work;
  bool has_thread = false;
};

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  Queue queues[kMostDevices * kStreamsPerDevice];
  std::string failure;
  std::map<std::string, int64_t> counters;
  int streams_made[kPriorities] = {};
};

State& state = *new State;  // never destroyed, since the streams' threads outlive main()
std::atomic<bool> contexts[kMostDevices];
std::atomic<bool> bad_fork{false};
thread_local int thread_device = 0;
thread_local int thread_streams[kMostDevices] = {};

const int fork_hook = pthread_atfork(nullptr, nullptr, [] {
  bad_fork = std::any_of(contexts, contexts + kMostDevices, [](auto& exists) { return exists.load(); });
});

c10::Stream stream_with_id(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

int queue_of(c10::Stream stream) {
  return stream.device_index() * kStreamsPerDevice + stream.id();
}

void check_for_failure() {
  TORCH_CHECK(state.failure.empty(), "CUDA error: device-side assert triggered (", state.failure, ")");
}

void hurry(Position position) {
  auto& queue = state.queues[position.queue];
  if (queue.wanted < position.count) {
    queue.wanted = position.count;
    queue.has_work.notify_one();
  }
}

void await(Lock& lock, Position position) {
  if (position.queue < 0) {
    return;
  }
  hurry(position);
  auto& queue = state.queues[position.queue];
  while (queue.done < position.count) {
    queue.wake_at = std::min(queue.wake_at, position.count);
    state.progress.wait(lock);
  }
}

// A wait holds up training only in the main thread, or in the one that runs the backward pass.
void count_wait() {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  bool is_training = gettid() == getpid() || std::string_view(name).starts_with("pt_autograd");
  state.counters[is_training ? "host waits" : "background waits"]++;
}

// A thread that asks twice in a row about unfinished work is polling, which is one wait.
void note_query(Position position) {
  thread_local Position last;
  thread_local int queries = 0;
  queries = position.queue == last.queue && position.count == last.count ? queries + 1 : 1;
  last = position;
  if (queries == 2) {
    count_wait();
    hurry(position);
  }
}

// Returns the first line of the task's error, if it has one.
std::string attempt(const Task& task) {
  try {
    task.run();
    return "";
  } catch (const std::exception& error) {
    std::string text = error.what();
    return text.substr(0, text.find('\n'));
  }
}

void serve(Queue& queue) {
  pthread_setname_np(pthread_self(), "simgpu_stream");
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  Lock lock(state.mutex);
  while (true) {
    queue.has_work.wait(lock, [&] { return !queue.tasks.empty(); });
    queue.has_work.wait_until(lock, queue.tasks.front().due, [&] { return queue.wanted > queue.done; });
    Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    await(lock, task.after);
    bool runs = task.run && state.failure.empty();

    lock.unlock();
    std::string failure = runs ? attempt(task) : "";
    task.run = nullptr;  // this may free memory, which takes the lock
    lock.lock();

    if (state.failure.empty()) {
      state.failure = failure;
    }
    queue.done++;
    if (queue.done >= queue.wake_at) {
      queue.wake_at = kNever;
      state.progress.notify_all();
    }
  }
}

void push(c10::Stream stream, std::function<void()> run, Position after) {
  static const int lag_ms = setting("SIMGPU_LAG_MS", kDefaultLagMs);
  // samestep's transfers use the last pool. Only another process may be waiting for one, and it can't hurry them.
  bool is_transfer = stream.id() > (kPriorities - 1) * kStreamsPerPool;
  std::chrono::milliseconds lag(is_transfer ? std::min(lag_ms, kDefaultLagMs) : lag_ms);
  make_context(stream.device_index());
  Lock lock(state.mutex);
  auto& queue = state.queues[queue_of(stream)];
  if (!queue.has_thread) {
    queue.has_thread = true;
    std::thread(serve, std::ref(queue)).detach();
  }
  queue.tasks.push_back({std::move(run), after, Clock::now() + lag});
  queue.issued++;
  if (queue.tasks.size() == 1) {
    queue.has_work.notify_one();
  }
}

}  // namespace

int device_count() {
  // As with CUDA, a change to the variable goes unseen once a device has been used.
  static int known = 1;
  if (std::any_of(contexts, contexts + kMostDevices, [](auto& exists) { return exists.load(); })) {
    return known;
  }
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    known = 1;
  } else if (!*visible) {
    known = 0;
  } else {
    known = std::min<int>(kMostDevices, 1 + std::count(visible, visible + strlen(visible), ','));
  }
  return known;
}

int current_device() {
  return thread_device;
}

void set_current_device(int device) {
  thread_device = device;
}

void make_context(int device) {
  TORCH_CHECK(!bad_fork, "CUDA error: initialization error (forked after the device was started)");
  if (!contexts[device]) {
    TORCH_CHECK(device < device_count(), "CUDA error: invalid device ordinal");
    contexts[device] = true;
  }
}

bool has_context(int device) {
  return contexts[device];
}

bool is_bad_fork() {
  return bad_fork;
}

c10::Stream default_stream(int device) {
  return stream_with_id(device, 0);
}

c10::Stream current_stream(int device) {
  return stream_with_id(device, thread_streams[device]);
}

c10::Stream exchange_stream(c10::Stream stream) {
  auto before = current_stream(stream.device_index());
  thread_streams[stream.device_index()] = stream.id();
  return before;
}

c10::Stream new_stream(int device, int priority) {
  make_context(device);
  Lock lock(state.mutex);
  int pool = std::clamp(-priority, 0, kPriorities - 1);
  return stream_with_id(device, 1 + pool * kStreamsPerPool + state.streams_made[pool]++ % kStreamsPerPool);
}

void enqueue(c10::Stream stream, std::function<void()> task) {
  push(stream, std::move(task), {});
}

Position end_of(c10::Stream stream) {
  Lock lock(state.mutex);
  return {queue_of(stream), state.queues[queue_of(stream)].issued};
}

bool is_reached(Position position) {
  Lock lock(state.mutex);
  check_for_failure();
  if (position.queue < 0 || state.queues[position.queue].done >= position.count) {
    return true;
  }
  note_query(position);
  return false;
}

void wait_on_stream(c10::Stream stream, Position position) {
  if (position.queue >= 0 && position.queue != queue_of(stream)) {
    push(stream, nullptr, position);
  }
}

void wait_on_host(Position position) {
  Lock lock(state.mutex);
  count_wait();
  await(lock, position);
  check_for_failure();
}

void synchronize(int device) {
  make_context(device);
  Lock lock(state.mutex);
  state.counters["device waits"]++;
  std::vector<Position> ends;
  for (int queue = device * kStreamsPerDevice; queue < (device + 1) * kStreamsPerDevice; queue++) {
    ends.push_back({queue, state.queues[queue].issued});
    hurry(ends.back());
  }
  for (auto end : ends) {
    await(lock, end);
  }
  check_for_failure();
}

void count(const std::string& name, int64_t amount) {
  Lock lock(state.mutex);
  state.counters[name] += amount;
}

std::map<std::string, int64_t> counters() {
  Lock lock(state.mutex);
  return state.counters;
}

int setting(const char* variable, int fallback) {
  const char* text = getenv(variable);
  return text ? atoi(text) : fallback;
}

}  // namespace sim
