// A simulated GPU, registered with torch as the device type "sim" (PrivateUse1).
//
// Every operator checks where its tensors are, and then runs the CPU's kernel on the same memory, so the results have
// the CPU's bits. All work is done at once. To find the accesses that a real GPU would leave unordered, each stream
// has a vector clock: for every stream, the last launch that this stream is known to come after.
//
//     stream 0   launch 1 (writes x)   launch 2                    clock of stream 0: [2, 0]
//     stream 1                         launch 1 (reads x)          clock of stream 1: [0, 1]   a race
//     stream 1   waits for stream 0    launch 2 (reads x)          clock of stream 1: [2, 2]   ordered
//
// Whatever the device observes goes to Python as a note, with a kind and a description. See `device.py`.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <unistd.h>

#include <list>
#include <map>
#include <set>

using at::Tensor;
using c10::DataPtr;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Storage;
using c10::Stream;
using std::string;

namespace {

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2;
constexpr int STREAMS = 64;
constexpr int NAN_BYTE = 0xFF;  // Memory that is filled with this byte reads as NaN in every floating-point type.

// ---- State ----------------------------------------------------------------------------------------------------------

using Clock = std::array<uint64_t, STREAMS>;
using Listener = void (*)(const char* kind, const char* description);

// One launch's use of a range of bytes.
struct Access {
  char* begin;
  char* end;
  int stream;
  uint64_t tick;
  bool writes;
  string operation;

  bool overlaps(const Access& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Access& other) const { return begin <= other.begin && other.end <= end; }
  bool is_before(const Clock& clock) const { return tick <= clock[stream]; }
  string describe() const { return operation + (writes ? " writes" : " reads"); }
};

// One allocation, on the device or in pinned host memory.
struct Allocation {
  size_t size;
  int stream;  // The stream that was current when the memory was allocated.
  bool pinned;
  std::vector<Access> accesses;    // The accesses that a later launch could still race with.
  std::set<int> recorded_streams;  // The streams that were declared with `record_stream`.
};

// A non-blocking copy into or out of pinned memory, which the host has not waited for.
struct PendingCopy {
  Access host_side;
  Storage keep_alive;
  string bytes;  // The bytes that will arrive on the host, or the bytes that the device was given.
};

struct State {
  std::recursive_mutex mutex;
  Clock host_clock{};
  Clock stream_clocks[STREAMS]{};
  std::map<char*, Allocation> allocations;
  std::vector<Access> freed_while_in_use[STREAMS];  // By the stream whose next tensor would get the memory.
  std::list<PendingCopy> pending_copies;
  std::vector<std::pair<string, string>> notes;
  int64_t allocated_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t streams_made = 0;
  Listener listener = nullptr;
  bool notes_every_launch = false;
};

State& state = *new State;  // It is never destroyed, because tensors are still freed while the process exits.
thread_local int current_stream = 0;
thread_local DeviceIndex current_device = 0;
const pid_t owner_process = getpid();

// Holds the lock on `state`. Python hears the notes only after the outermost lock is released, since the listener
// takes the GIL, and a thread that holds the GIL may be waiting for this lock.
struct Lock {
  static inline thread_local int depth = 0;

  Lock() {
    state.mutex.lock();
    depth++;
  }

  ~Lock() {
    decltype(state.notes) notes;
    if (--depth == 0) notes.swap(state.notes);
    state.mutex.unlock();
    for (auto& [kind, description] : notes) {
      if (state.listener) state.listener(kind.c_str(), description.c_str());
    }
  }
};

void note(string kind, string description) {
  Lock lock;
  state.notes.emplace_back(kind, description);
}

// A fault is noted as well as raised, because a kernel's self-check catches the exception and tries another kernel.
void fault(string description) {
  note("fault", description);
  TORCH_CHECK(false, description);
}

// CUDA cannot be used in a forked child.
void abort_if_forked(const char* action) {
  if (getpid() == owner_process) return;
  fprintf(stderr, "CUDA error: initialization error (%s after a fork)\n", action);
  abort();
}

Allocation* allocation_of(const void* pointer) {
  auto found = state.allocations.upper_bound((char*)pointer);
  if (found == state.allocations.begin()) return nullptr;
  auto& [start, allocation] = *--found;
  return (char*)pointer < start + allocation.size ? &allocation : nullptr;
}

// ---- Order ----------------------------------------------------------------------------------------------------------

void advance_to(Clock& clock, const Clock& other) {
  for (int stream = 0; stream < STREAMS; stream++) clock[stream] = std::max(clock[stream], other[stream]);
}

template <class Predicate>
void finish_copies(Predicate is_due) {
  state.pending_copies.remove_if([&](PendingCopy& copy) {
    if (!is_due(copy.host_side)) return false;
    if (copy.host_side.writes) {
      memcpy(copy.host_side.begin, copy.bytes.data(), copy.bytes.size());
    } else if (memcmp(copy.host_side.begin, copy.bytes.data(), copy.bytes.size())) {
      note("race", "the host changed pinned memory that a copy to the device was still reading");
    }
    return true;
  });
}

void host_waits_for(const Clock& clock, string reason) {
  Lock lock;
  note("wait", reason);
  advance_to(state.host_clock, clock);
  finish_copies([](const Access& access) { return access.is_before(state.host_clock); });
}

void host_waits(string reason) { host_waits_for(state.stream_clocks[current_stream], reason); }

void launch(string kind, string description) {
  abort_if_forked("a launch");
  Lock lock;
  Clock& clock = state.stream_clocks[current_stream];
  advance_to(clock, state.host_clock);
  clock[current_stream]++;
  if (state.notes_every_launch) note(kind, description);
}

// Records that the latest launch reads or writes a tensor, and notes each earlier access that it races with.
Access record_access(const Tensor& tensor, bool writes, string operation) {
  if (tensor.numel() == 0) return {};
  size_t extent =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (extent > tensor.storage().nbytes()) fault(operation + " uses a tensor whose storage has been freed");

  Lock lock;
  char* base = (char*)tensor.storage().data();
  char* begin = base + tensor.storage_offset() * tensor.itemsize();
  const Clock& clock = state.stream_clocks[current_stream];
  Access access{begin, base + extent, current_stream, clock[current_stream], writes, operation};
  Allocation* allocation = allocation_of(base);
  if (!allocation) return access;

  for (const Access& earlier : allocation->accesses) {
    if (!earlier.is_before(clock) && (writes || earlier.writes) && earlier.overlaps(access)) {
      note("race", access.describe() + " what " + earlier.describe() + " on another stream");
    }
  }
  // An earlier access is forgotten once the host has waited for it, or once this access stands for it.
  std::erase_if(allocation->accesses, [&](const Access& earlier) {
    bool is_no_stronger = writes || (!earlier.writes && earlier.stream == current_stream);
    bool is_superseded = earlier.is_before(clock) && access.covers(earlier) && is_no_stronger;
    return is_superseded || earlier.is_before(state.host_clock);
  });
  allocation->accesses.push_back(access);
  return access;
}

// ---- Memory ---------------------------------------------------------------------------------------------------------

void free_memory(void* pointer) {
  std::lock_guard lock(state.mutex);
  Allocation allocation = std::move(state.allocations.extract((char*)pointer).mapped());
  bool needs_event = allocation.pinned ? !allocation.accesses.empty() : !allocation.recorded_streams.empty();
  if (needs_event) abort_if_forked("freeing memory that needs an event");
  if (!allocation.pinned) {
    state.allocated_bytes -= allocation.size;
    // CUDA's allocator gives the memory straight to the next tensor of the stream that allocated it.
    for (const Access& access : allocation.accesses) {
      if (access.stream != allocation.stream && !allocation.recorded_streams.contains(access.stream)) {
        state.freed_while_in_use[allocation.stream].push_back(access);
      }
    }
  }
  free(pointer);
}

void note_reuse_of_busy_memory() {
  for (const Access& access : std::exchange(state.freed_while_in_use[current_stream], {})) {
    if (!access.is_before(state.stream_clocks[current_stream]) && !access.is_before(state.host_clock)) {
      note("race", "memory was freed, and may be reused, while " + access.operation + " uses it on another stream");
    }
  }
}

struct Allocator : c10::DeviceAllocator {
  bool pinned;
  explicit Allocator(bool pinned) : pinned(pinned) {}

  DataPtr allocate(size_t size) override {
    Device device = pinned ? Device(c10::kCPU) : Device(SIM, current_device);
    if (size == 0) return {nullptr, device};
    char* pointer = (char*)aligned_alloc(512, (size + 511) / 512 * 512);
    memset(pointer, NAN_BYTE, size);  // So that reading memory before it is written spoils the result.
    Lock lock;
    state.allocations[pointer] = {size, current_stream, pinned};
    if (!pinned) {
      state.allocated_bytes += size;
      state.peak_bytes = std::max(state.peak_bytes, state.allocated_bytes);
      note_reuse_of_busy_memory();
    }
    return {pointer, pointer, free_memory, device};
  }

  void recordStream(const DataPtr& data, Stream stream) override {
    Lock lock;
    if (Allocation* allocation = allocation_of(data.get())) allocation->recorded_streams.insert(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = state.allocated_bytes;
    stats.allocated_bytes[0].peak = state.peak_bytes;
    return stats;
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { state.peak_bytes = state.allocated_bytes; }
};

Allocator& device_allocator = *new Allocator(false);
Allocator& pinned_allocator = *new Allocator(true);

bool is_pinned(const void* pointer) {
  std::lock_guard lock(state.mutex);
  Allocation* allocation = allocation_of(pointer);
  return allocation && allocation->pinned;
}

// ---- Devices, streams and events, as torch asks for them. An event is a copy of a stream's clock. -------------------

struct Runtime : c10::impl::DeviceGuardImplInterface {
  static Stream stream_of(Device device, int id) { return Stream(Stream::UNSAFE, device, id); }

  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_of(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }

  Stream getNewStream(Device device, int) const override {
    return stream_of(device, 1 + state.streams_made++ % (STREAMS - 1));
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock;
    delete (Clock*)*event;
    *event = new Clock(state.stream_clocks[stream.id()]);
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock;
    if (event) advance_to(state.stream_clocks[stream.id()], *(Clock*)event);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    abort_if_forked("destroying an event");
    delete (Clock*)event;
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(*(Clock*)event, "Event.synchronize");
  }

  void synchronizeStream(const Stream& stream) const override {
    host_waits_for(state.stream_clocks[stream.id()], "Stream.synchronize");
  }

  void synchronizeDevice(DeviceIndex) const override {
    Clock everything{};
    for (const Clock& clock : state.stream_clocks) advance_to(everything, clock);
    host_waits_for(everything, "synchronize");
  }

  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    device_allocator.recordStream(data, stream);
  }
};

struct Generator : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex index) {
    device_ = Device(SIM, index);
    key_set_ = DispatchKeySet(DispatchKey::PrivateUse1);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }

  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    DataPtr resized = device_allocator.allocate(size);
    if (size && storage.nbytes()) memcpy(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

// ---- The same bytes, seen as a tensor of the host or of the device --------------------------------------------------

Tensor view_of(Storage storage, DispatchKey key, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

Storage host_storage_of(const Storage& storage) {
  auto let_go = [](void* kept) { delete (Storage*)kept; };
  DataPtr same_bytes(storage.mutable_data(), new Storage(storage), let_go, Device(c10::kCPU));
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(same_bytes), c10::GetCPUAllocator(), true);
}

Tensor host_alias_of(const Tensor& tensor) {
  return view_of(host_storage_of(tensor.storage()), DispatchKey::CPU, tensor);
}

Tensor device_copy_of(const Tensor& tensor) {
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), &device_allocator, true);
  if (storage.nbytes()) memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  return view_of(storage, DispatchKey::PrivateUse1, tensor);
}

Tensor result_on_device(const Tensor& result, string operation) {
  Tensor copy = device_copy_of(result);
  record_access(copy, true, operation);
  return copy;
}

// ---- Operators ------------------------------------------------------------------------------------------------------

using Names = const std::set<string>;
// CUDA must tell the host the value or the size of these operators' results.
Names WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "unique_dim",
                 "unique_consecutive"};
Names INDEXING = {"index", "_index_put_impl_"};
// Beside the pointwise operators, these take a host tensor of no dimensions as a number.
Names TAKING_HOST_SCALARS = {"masked_fill_", "fill_", "index_fill_", "_index_put_impl_", "floor_divide"};
// These change only how a storage is viewed, and launch nothing.
Names VIEWING = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "resize_",
                 "is_set_to"};
// CUDA has one kernel for each of these, where the CPU composes others.
Names FUSED_ON_CUDA = {"convolution", "convolution_backward", "_chunk_cat", "split_with_sizes_copy"};
Names WRITTEN_HERE = {"empty", "empty_strided", "record_stream", "is_pinned"};

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) {
    if (list.get(i).isTensor()) list.set(i, map_tensors(list.get(i), function));
  }
  return list;
}

// CUDA's `_foreach_copy_` goes through fp32 even from bf16 to bf16, which turns every NaN into one pattern.
void rewrite_nans(const Tensor& tensor) {
  if (tensor.scalar_type() != c10::kBFloat16 || !tensor.is_contiguous()) return;
  uint16_t* bits = (uint16_t*)tensor.data_ptr();
  for (int64_t i = 0; i < tensor.numel(); i++) {
    if ((bits[i] & 0x7FFF) > 0x7F80) bits[i] = 0x7FFF;
  }
}

// One call of an operator: its arguments move to the host, the CPU's kernel runs, and its results move back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op(op), stack(stack), name(op.schema().name().substr(strlen("aten::"))), waits(WAITING.contains(name)) {}

  void run() {
    move_arguments_to_host();
    c10::OptionalDeviceGuard guard(device);
    launch("launch", name);
    for (Argument& argument : arguments) record_access(argument.on_device, argument.is_written, name);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    for (Argument& argument : arguments) {
      if (argument.is_written) adopt_changes(argument);
    }
    move_results_to_device();
    if (waits) host_waits(name);
  }

 private:
  struct Argument {
    Tensor on_device;
    Tensor alias;
    bool is_written;
  };

  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  string name;
  bool waits;
  std::optional<Device> device;
  std::vector<Argument> arguments;
  std::map<c10::StorageImpl*, Storage> host_storages;  // Tensors that share a storage get aliases that share one.

  void move_arguments_to_host() {
    const auto& parameters = op.schema().arguments();
    IValue* values = stack.data() + stack.size() - parameters.size();
    // Writing one number under a mask is `masked_fill_`. Any other use of a mask must first count its true values.
    bool fills = name == "_index_put_impl_" && values[2].toTensor().is_cpu();
    for (size_t i = 0; i < parameters.size(); i++) {
      const c10::Argument& parameter = parameters[i];
      bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
      bool is_index = INDEXING.contains(name) && i == 1;
      if (name == "repeat_interleave" && parameter.name() == "output_size") waits = values[i].isNone();
      if (values[i].isDevice()) values[i] = Device(c10::kCPU);
      if (values[i].isGenerator()) values[i] = host_generator(values[i].toGenerator());
      values[i] = map_tensors(values[i], [&](const Tensor& tensor) {
        if (!tensor.is_privateuseone()) {
          check_host_argument(tensor, parameter.name(), is_written, is_index);
          return tensor;
        }
        waits |= is_index && tensor.scalar_type() == c10::kBool && !fills;
        return alias_of(tensor, is_written);
      });
    }
  }

  at::Generator host_generator(at::Generator generator) {
    if (generator.device().type() != SIM) fault(name + ": Expected a 'sim' device type for generator but found 'cpu'");
    return at::detail::createCPUGenerator(generator.get<Generator>()->random64());
  }

  void check_host_argument(const Tensor& tensor, const string& parameter, bool is_written, bool is_index) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if (is_index) {
      launch("upload", "an index");
      host_waits("a host tensor as an index");
      return;
    }
    bool takes_scalars =
        op.hasTag(at::Tag::pointwise) || TAKING_HOST_SCALARS.contains(name) || name.starts_with("_foreach");
    if (!(takes_scalars && tensor.is_cpu() && tensor.dim() == 0 && !is_written)) misplaced(parameter, tensor);
  }

  void misplaced(const string& what, const Tensor& tensor) {
    fault(name + ": Expected all tensors to be on the same device, but " + what + " is on " + tensor.device().str());
  }

  Tensor alias_of(const Tensor& tensor, bool is_written) {
    if (device && *device != tensor.device()) misplaced("an argument", tensor);
    device = tensor.device();
    for (Argument& argument : arguments) {
      if (argument.on_device.is_same(tensor)) {
        argument.is_written |= is_written;
        return argument.alias;
      }
    }
    Storage& storage = host_storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = host_storage_of(tensor.storage());
    arguments.push_back({tensor, view_of(storage, DispatchKey::CPU, tensor), is_written});
    return arguments.back().alias;
  }

  // The CPU's kernel may have resized an `out` argument, and given it new memory.
  void adopt_changes(const Argument& argument) {
    const auto& [on_device, alias, _] = argument;
    if (name == "_foreach_copy_") rewrite_nans(alias);
    c10::TensorImpl* tensor = on_device.unsafeGetTensorImpl();
    bool has_moved = alias.storage().data() != on_device.storage().data();
    if (has_moved) tensor->set_storage_keep_dtype(device_copy_of(alias).storage());
    if (has_moved || alias.sizes() != on_device.sizes() || alias.strides() != on_device.strides()) {
      tensor->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }

  void move_results_to_device() {
    for (auto result = stack.end() - op.schema().returns().size(); result != stack.end(); result++) {
      *result = map_tensors(*result, [&](const Tensor& tensor) {
        for (Argument& argument : arguments) {
          if (argument.alias.is_same(tensor)) return argument.on_device;
        }
        return result_on_device(tensor, name);
      });
    }
  }
};

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// CUDA copies without the host's help only between pinned memory and the device, and only bytes that need no change.
bool can_copy_in_background(const Tensor& from, const Tensor& to) {
  const Tensor& on_host = from.is_cpu() ? from : to;
  bool is_laid_out_alike = from.is_non_overlapping_and_dense() && from.strides() == to.strides();
  bool needs_no_change = from.dtype() == to.dtype() && (is_laid_out_alike || on_host.is_contiguous());
  return needs_no_change && is_pinned(on_host.storage().data());
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  string kind = from.is_cpu() ? "upload" : to.is_cpu() ? "download" : "launch";
  string operation = kind == "launch" ? "copy_" : "a copy (" + kind + ")";
  launch(kind, operation);
  Access read = record_access(from, false, operation);
  Access written = record_access(to, true, operation);
  if (kind == "launch") {
    host_alias_of(to).copy_(host_alias_of(from));
    return to;
  }

  Access host_side = from.is_cpu() ? read : written;
  {
    Lock lock;  // An earlier copy of the same host bytes ends first. If nothing orders the two, that is noted above.
    finish_copies([&](const Access& other) { return (other.writes || host_side.writes) && other.overlaps(host_side); });
  }
  host_alias_of(to).copy_(host_alias_of(from));
  if (non_blocking && can_copy_in_background(from, to)) {
    Lock lock;
    Storage storage = (from.is_cpu() ? from : to).storage();
    state.pending_copies.push_back({host_side, storage, string(host_side.begin, host_side.end)});
    if (host_side.writes) memset(host_side.begin, NAN_BYTE, host_side.end - host_side.begin);  // Until the host waits.
  } else if (kind == "download" || !non_blocking) {
    host_waits("a blocking " + kind);
  }
  return to;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  if (pin.value_or(false)) fault("Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> type,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(type));
}

void register_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("record_stream", [](Tensor& tensor, Stream stream) {
    device_allocator.recordStream(tensor.storage().data_ptr(), stream);
  });
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& full_name : dispatcher.getAllOpNames()) {
    if (!full_name.name.starts_with("aten::")) continue;
    string name = full_name.name.substr(strlen("aten::"));
    bool has_cpu_kernel = dispatcher.findOp(full_name)->hasKernelForDispatchKey(DispatchKey::CPU);
    bool is_fused = name.starts_with("_foreach_") || FUSED_ON_CUDA.contains(name);
    if (WRITTEN_HERE.contains(name) || !(has_cpu_kernel || is_fused)) continue;
    string overload = full_name.overload_name.empty() ? name : name + "." + full_name.overload_name;
    if (VIEWING.contains(name)) {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_view>());
    } else {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_operator>());
    }
  }
}

}  // namespace

// What the operators that are written in Python need.
TORCH_LIBRARY(sim, library) {
  library.def("launch(str name) -> ()", [](string name) { launch("launch", name); });
  library.def("result_on_device(Tensor result, str name) -> Tensor", result_on_device);
  library.def("host_alias(Tensor tensor, bool writes, str name) -> Tensor",
              [](const Tensor& tensor, bool writes, string name) {
                record_access(tensor, writes, name);
                return host_alias_of(tensor);
              });
}

extern "C" void set_listener(Listener listener, bool notes_every_launch) {
  state.listener = listener;
  state.notes_every_launch = notes_every_launch;
}

extern "C" void install() {
  c10::SetAllocator(SIM, &device_allocator);
  c10::impl::registerDeviceGuard(SIM, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
}
