// Registers the simulated device with torch, and the operators by which Python drives it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "copies.h"
#include "kernels.h"

namespace sim {

using at::Tensor;
using std::optional;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return state.context == device; }
  c10::DeviceIndex deviceCount() const override { return state.devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(
    at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
    optional<bool> pinned, optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
    optional<at::Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kKeys, c10::dtype_or_default(dtype));
}

void fit_storage(const Tensor& x) {
  if (x.numel() && span(x).second > int64_t(x.storage().nbytes())) resize_storage(x.storage(), span(x).second);
}

const Tensor& resize(const Tensor& x, at::IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (x.sizes() != sizes) x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  fit_storage(x);
  return x;
}

Tensor& set_view(Tensor& x, at::Storage storage, int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == x.device(), "Attempted to set the storage of a tensor to one on another device");
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? c10::contiguous_strides(sizes) : strides, offset);
  fit_storage(x);
  return x;
}

Tensor& set_storage(Tensor& x, at::Storage storage) {
  const int64_t size = storage.nbytes() / x.element_size();
  return set_view(x, std::move(storage), 0, {size}, {1});
}

Tensor& set_tensor(Tensor& x, const Tensor& like) {
  return set_view(x, like.storage(), like.storage_offset(), like.sizes(), like.strides());
}

// `names` are the operators that get a kernel of their own, so that torch does not build them from smaller ones.
void start(int64_t devices, int64_t capacity, optional<at::Generator> random, std::vector<std::string> names) {
  state.devices = devices;
  device_memory.capacity = capacity;
  generator = std::move(random);
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const std::string& name : names) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// One launch of a kernel that is written in Python.
void declare(std::string name, at::TensorList reads, at::TensorList writes) {
  launch();
  count(name);
  for (const Tensor& x : reads) touch(x, false, name);
  for (const Tensor& x : writes) touch(x, true, name);
}

c10::Dict<std::string, int64_t> counts() {
  Lock lock(state.mutex);
  c10::Dict<std::string, int64_t> all;
  for (const auto& [name, amount] : state.counts) all.insert(name, amount);
  return all;
}

const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), c10::SetAllocator(kType, &device_memory), true);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(simulated, m) {
  m.def("start(int devices, int capacity, Generator? random, str[] names) -> ()", &start);
  m.def("declare(str name, Tensor[] reads, Tensor[] writes) -> ()", &declare);
  m.def("on_host(Tensor x) -> Tensor", &on_host);
  m.def("counts() -> Dict(str, int)", &counts);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("resize_", &resize);
  m.impl("_copy_from", &copy_from);
  m.impl("set_.source_Storage_storage_offset", &set_view);
  m.impl("set_.source_Storage", &set_storage);
  m.impl("set_.source_Tensor", &set_tensor);
  m.impl("is_set_to", &at::native::is_set_to);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  m.impl("unfold", &at::native::unfold);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("record_stream", [](Tensor& x, c10::Stream on) { device_memory.recordStream(x.storage().data_ptr(), on); });
}

}  // namespace sim
