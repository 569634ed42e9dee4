#include "device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <cstring>

#include "memory.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

int index_or_current(int index) {
  return index < 0 ? current_device() : index;
}

// Its state is a seed and an offset, as on CUDA.
struct Generator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit Generator(int device)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    state = {seed, 0};
  }

  uint64_t current_seed() const override {
    return state.seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_offset(uint64_t offset) override {
    state.offset = offset;
  }

  uint64_t get_offset() const override {
    return state.offset;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof state, "RNG state must be a torch.ByteTensor of 16 bytes");
    memcpy(&state, bytes.data(), sizeof state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }
};

struct Event {
  Position position;
  std::shared_ptr<Clock::time_point> time;
};

// An event that has never been recorded is null, and counts as reached.
Position position_of(void* event) {
  return event ? static_cast<Event*>(event)->position : Position();
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return device_count();
  }

  c10::Device getDevice() const override {
    return c10::Device(c10::kCUDA, current_device());
  }

  // Changing to a device makes a context on it. A guard that changes back does not.
  void setDevice(c10::Device device) const override {
    if (index_or_current(device.index()) != current_device()) {
      make_context(device.index());
      set_current_device(device.index());
    }
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(index_or_current(device.index()));
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    synchronize(index_or_current(device));
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(index_or_current(device.index()));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return default_stream(index_or_current(device.index()));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return new_stream(index_or_current(device.index()));
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return new_stream(index_or_current(device.index()), priority);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return exchange_stream(stream);
  }

  bool queryStream(const c10::Stream& stream) const override {
    return is_reached(end_of(stream));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    wait_on_host(end_of(stream));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*handle) {
      *handle = new Event;
    }
    auto* event = static_cast<Event*>(*handle);
    event->time = std::make_shared<Clock::time_point>();
    enqueue(stream, [time = event->time] { *time = Clock::now(); });
    event->position = end_of(stream);
  }

  void block(void* event, const c10::Stream& stream) const override {
    wait_on_stream(stream, position_of(event));
  }

  bool queryEvent(void* event) const override {
    return is_reached(position_of(event));
  }

  void synchronizeEvent(void* event) const override {
    wait_on_host(position_of(event));
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "Both events must be completed before calculating elapsed time.");
    auto elapsed = *static_cast<Event*>(end)->time - *static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return device_count() > 0;
  }

  bool hasCUDA() const override {
    return device_count() > 0;
  }

  int getNumGPUs() const override {
    return device_count();
  }

  c10::DeviceIndex deviceCount() const override {
    return device_count();
  }

  c10::DeviceIndex current_device() const override {
    return sim::current_device();
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return sim::current_device();
  }

  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return has_context(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(index_or_current(device));
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }

  bool isPinnedPtr(const void* address) const override {
    return is_pinned(address);
  }
};

const bool is_registered = [] {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, device_allocator());
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  return true;
}();

}  // namespace

const at::Generator& default_generator(int device) {
  static auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMostDevices; index++) {
      made->push_back(at::make_generator<Generator>(index));
    }
    return made;
  }();
  return generators->at(device);
}

uint64_t draw_seed(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  generator.set_offset(generator.get_offset() + 4);
  // The CPU's generator takes only 32 bits, so seed and offset are mixed into those.
  uint64_t mixed = generator.current_seed() * 0x9E3779B97F4A7C15 + generator.get_offset();
  return mixed * 0xBF58476D1CE4E5B9 >> 32;
}

}  // namespace sim
