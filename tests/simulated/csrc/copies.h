// Copies between the host and the device. Only one with pinned memory lets the host go on, and its result is late.
#pragma once

#include <list>

#include "memory.h"

namespace sim {

// A copy that the host has not waited for. `values` are the bytes that a download will leave in `host`, which is
// poison until then, or those that an upload must still find there. It holds the storage and not the tensor, whose
// Python object could only be dropped under the interpreter's lock.
struct Flight {
  bool is_download;
  c10::Storage storage;
  char* host;
  std::string values;
  int stream;
  int64_t tick;

  bool overlaps(const char* data, size_t size) const { return host < data + size && data < host + values.size(); }
  bool precedes(const Clock& clock) const { return tick <= clock[stream]; }

  void verify_source() const {
    TORCH_CHECK(!std::memcmp(host, values.data(), values.size()), "the host wrote to pinned memory during its upload");
  }
};

inline std::list<Flight>& flights = *new std::list<Flight>;

inline void finish_copies() {
  for (auto next = flights.begin(); next != flights.end();) {
    if (!next->precedes(state.host)) {
      ++next;
      continue;
    }
    const Flight flight = std::move(*next);
    next = flights.erase(next);
    if (flight.is_download) {
      std::memcpy(flight.host, flight.values.data(), flight.values.size());
    } else {
      flight.verify_source();
    }
  }
}

inline void start_download(const at::Tensor& from, const at::Tensor& to, int64_t tick) {
  auto* host = static_cast<char*>(to.data_ptr());
  flights.remove_if([&](const Flight& earlier) {
    if (earlier.is_download || !earlier.overlaps(host, to.nbytes())) return false;
    TORCH_CHECK(earlier.precedes(state.streams[current_stream]), "a download did not wait for an upload of its target");
    earlier.verify_source();
    return true;
  });
  on_host(to).copy_(on_host(from));
  flights.push_back({true, to.storage(), host, std::string(host, to.nbytes()), current_stream, tick});
  std::memset(host, kPoison, to.nbytes());
}

inline void start_upload(const at::Tensor& from, const at::Tensor& to, int64_t tick) {
  auto* host = static_cast<char*>(from.data_ptr());
  std::vector<const Flight*> sources;  // downloads that this stream sees the end of, although the host does not
  for (const Flight& earlier : flights) {
    if (!earlier.is_download || !earlier.overlaps(host, from.nbytes())) continue;
    TORCH_CHECK(earlier.precedes(state.streams[current_stream]), "an upload did not wait for the download of its source");
    sources.push_back(&earlier);
    std::memcpy(earlier.host, earlier.values.data(), earlier.values.size());
  }
  on_host(to).copy_(on_host(from));
  flights.push_back({false, from.storage(), host, std::string(host, from.nbytes()), current_stream, tick});
  for (const Flight* source : sources) std::memset(source->host, kPoison, source->values.size());
}

inline at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  const bool crosses = from.is_cpu() || to.is_cpu();
  const std::string name = !crosses ? "aten::copy_" : to.is_cpu() ? "download" : "upload";
  const int64_t tick = launch();
  if (!from.is_cpu()) touch(from, false, name);
  if (!to.is_cpu()) touch(to, true, name);
  if (!crosses) {
    count("kernel aten::copy_");
    on_host(to).copy_(on_host(from));
    return to;
  }
  // CUDA stages anything else through pageable memory, for which the host may have to wait.
  const at::Tensor& host = to.is_cpu() ? to : from;
  const bool direct = host.is_contiguous() && from.dtype() == to.dtype() && from.sizes() == to.sizes();
  count(name + (current_stream ? " bytes on a side stream" : " bytes on the compute stream"), host.nbytes());
  if (non_blocking && direct && pinned_memory.holds(host.data_ptr())) {
    Lock lock(state.mutex);
    (to.is_cpu() ? start_download : start_upload)(from, to, tick);
  } else {
    host_waits(state.streams[current_stream], name);
    on_host(to).copy_(on_host(from));
  }
  return to;
}

}  // namespace sim
