// The part of the stand-in device that torch takes only from C++. See device.py.
//
// Its memory is the host's, so a tensor on it can be viewed as a CPU tensor. This file allocates,
// copies and makes views. Every other operator runs on the CPU, through torch's own fallback.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <set>

// Python reads and writes this through ctypes, as `device.Gauges`.
struct Gauges {
  std::atomic<int64_t> reads, blocking_uploads, bytes, peak_bytes, float64_refusals, has_float64{1};
};
extern "C" {
Gauges gauges;
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kStandIn = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kStandIn, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// True inside the fallback, whose trips to the CPU a real device would not make.
thread_local bool in_kernel = false;

// Memory.

struct Allocator final : c10::Allocator {
  struct Block {
    void* data;
    int64_t size;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    gauges.bytes -= block->size;
    c10::free_cpu(block->data);
  }

  c10::DataPtr allocate(size_t size) override {
    auto* block = new Block{c10::alloc_cpu(size), static_cast<int64_t>(size)};
    gauges.peak_bytes = std::max(gauges.peak_bytes.load(), gauges.bytes += block->size);
    return {block->data, block, &release, kDevice};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} allocator;

at::ScalarType supported(optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  bool refused = !gauges.has_float64 && (dtype == at::kDouble || dtype == at::kComplexDouble);
  gauges.float64_refusals += refused;
  TORCH_CHECK_TYPE(!refused, "This device has no float64, as MPS has none.");
  return dtype;
}

Tensor empty(IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kKeys, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& self, IntArrayRef shape, optional<at::MemoryFormat> format) {
  auto* tensor = self.unsafeGetTensorImpl();
  if (self.sizes() != shape) {
    tensor->set_sizes_contiguous(shape);
    const auto& storage = self.storage();
    size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
    if (needed > storage.nbytes()) {
      auto larger = allocator.allocate(needed);
      std::copy_n(static_cast<const char*>(storage.data()), storage.nbytes(),
                  static_cast<char*>(larger.get()));
      storage.set_data_ptr_noswap(std::move(larger));
      storage.set_nbytes(needed);
    }
  }
  if (format) tensor->empty_tensor_restride(*format);
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef shape,
                    IntArrayRef strides) {
  auto* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  strides.empty() ? tensor->set_sizes_contiguous(shape)
                  : tensor->set_sizes_and_strides(shape, strides);
  return self;
}

// Traffic with the host.

Tensor as_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!in_kernel && target.is_cpu()) {
    supported(target.scalar_type());  // MPS converts before it copies
    TORCH_CHECK(!non_blocking, "The host could read this copy before it has arrived.");
    gauges.reads++;
  } else if (!in_kernel && source.is_cpu() && !non_blocking) {
    gauges.blocking_uploads++;
  }
  if (target.numel()) as_cpu(target).copy_(as_cpu(source));
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy(source, target.resize_(source.sizes()), false);
}

at::Scalar item(const Tensor& self) {
  gauges.reads += !in_kernel;
  return as_cpu(self).item();
}

// Every other operator.

at::Generator& generator() {
  static auto own = at::detail::createCPUGenerator(1);
  return own;
}

// While a CPU kernel that draws stands in, the CPU's generator has the device's state.
struct Kernel {
  const bool draws;

  explicit Kernel(bool draws) : draws(draws) { toggle(); }
  ~Kernel() { toggle(); }

  void toggle() const {
    in_kernel = !in_kernel;
    if (!draws) return;
    at::Generator host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(generator().get_state());
    generator().set_state(state);
  }
};

// As on CUDA, only a single number or an index may come from the CPU.
void refuse_cpu_tensors(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  auto check = [&](const c10::IValue& value) {
    bool on_cpu = value.isTensor() && value.toTensor().is_cpu() && value.toTensor().dim() > 0;
    TORCH_CHECK(!on_cpu, "Expected all tensors to be on the same device, but ", schema.name(),
                " got one on the CPU.");
  };
  for (const auto& argument : arguments) {
    check(argument);
    if (argument.isTensorList()) {
      for (const auto& part : argument.toListRef()) check(part);
    }
  }
}

// The host needs values to go on, such as to know the shape of the result. A mask as an index
// comes here as `nonzero`.
const std::set<std::string> kWaiting = {"aten::_unique2", "aten::bincount", "aten::equal",
                                        "aten::masked_select", "aten::nonzero"};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (in_kernel) return at::native::cpu_fallback(op, stack);
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  refuse_cpu_tensors(op.schema(), arguments);
  gauges.reads += kWaiting.contains(op.schema().name());
  Kernel running(op.hasTag(at::Tag::nondeterministic_seeded));
  at::native::cpu_fallback(op, stack);
}

// What torch asks of any accelerator. This one has one stream, whose work is always done.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kStandIn> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(standin, library) {
  c10::SetAllocator(kStandIn, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("get_rng_state", [] { return generator().get_state(); });
  library.def("set_rng_state", [](const Tensor& state) { generator().set_state(state); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// Autocast casts nothing here.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
