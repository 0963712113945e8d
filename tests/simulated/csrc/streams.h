// Devices, streams and events. Kernels run at once; vector clocks say what a GPU would have finished by then.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kStreams = 64;  // stream 0 is the default; the others are handed out in turn, as CUDA's pool is

// For each stream, how many of its launches are known to be over.
using Clock = std::array<int64_t, kStreams>;
using Lock = std::lock_guard<std::recursive_mutex>;

inline void merge(Clock& into, const Clock& from) {
  for (int i = 0; i < kStreams; ++i) into[i] = std::max(into[i], from[i]);
}

// The latest reads, or the latest writes, of one stream.
struct Access {
  int stream;
  bool writes;
  int64_t tick, first, last;  // the last two in bytes
  std::string by;
};

struct State {
  std::recursive_mutex mutex;
  std::array<Clock, kStreams> streams{};
  Clock host{};
  int next_stream = 0;
  int devices = 0;
  int context = -1;  // the one device that this process has touched
  std::map<std::string, int64_t> counts;
  std::array<std::vector<Access>, kStreams> freed;  // other streams' uses of what has gone back to each one's pool
};

// Never destroyed: tensors are freed until the very end of the process.
inline State& state = *new State;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local int current_stream = 0;

void finish_copies();

inline void count(const std::string& what, int64_t amount = 1) {
  Lock lock(state.mutex);
  state.counts[what] += amount;
}

inline void open_context(int device) {
  Lock lock(state.mutex);
  TORCH_CHECK(device < state.devices, "invalid device ordinal ", device);
  if (state.context < 0) state.context = device;
  TORCH_CHECK(state.context == device, "a rank on device ", state.context, " opened a second context, on device ", device);
}

// Starts one launch on the current stream, and returns its tick.
inline int64_t launch() {
  Lock lock(state.mutex);
  merge(state.streams[current_stream], state.host);
  for (const Access& access : std::exchange(state.freed[current_stream], {})) {
    TORCH_CHECK(
        access.tick <= state.streams[current_stream][access.stream], "memory of stream ", current_stream,
        " was freed while ", access.by, " on stream ", access.stream, " could still be using it");
  }
  return ++state.streams[current_stream][current_stream];
}

inline void host_reaches(const Clock& clock) {
  Lock lock(state.mutex);
  merge(state.host, clock);
  finish_copies();
}

inline void host_waits(const Clock& clock, const std::string& why) {
  count("wait " + why);
  host_reaches(clock);
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream stream(Device device, int id) {
    return Stream(Stream::UNSAFE, device.has_index() ? device : Device(kType, current_device), id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.devices; }
  Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }

  void setDevice(Device device) const override {
    open_context(device.index());  // as cudaSetDevice does
    current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    if (device.has_index()) setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    Lock lock(state.mutex);
    const Stream made = stream(device, 1 + state.next_stream++ % (kStreams - 1));
    open_context(made.device_index());
    return made;
  }

  Stream exchangeStream(Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_stream, next.id()));
  }

  void record(void** event, const Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(state.mutex);
    open_context(on.device_index());
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {state.streams[on.id()], std::chrono::steady_clock::now()};
  }

  void block(void* event, const Stream& waiting) const override {
    Lock lock(state.mutex);
    if (event) merge(state.streams[waiting.id()], static_cast<Event*>(event)->clock);
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  // A query succeeds at once, and teaches the host nothing: a watchdog's polling must not hide a missing wait.
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(static_cast<Event*>(event)->clock, "event");
  }

  void synchronizeStream(const Stream& on) const override { host_waits(state.streams[on.id()], "stream"); }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    Lock lock(state.mutex);
    open_context(device < 0 ? current_device : device);
    Clock all{};
    for (const Clock& clock : state.streams) merge(all, clock);
    host_waits(all, "device");
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto span = static_cast<Event*>(second)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(span).count();
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& on) const override;
};

}  // namespace sim
