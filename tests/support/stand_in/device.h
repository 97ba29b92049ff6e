// What torch asks of a device: its current one, streams, events and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>

#include "memory.h"

namespace stand_in {

struct Event {
  Mark mark;
  int polls = 0;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, resolved(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return pooled_stream(device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*priority*/) const override {
    return pooled_stream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Queue::of(stream).end().is_reached();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_wait(Queue::of(stream).end());
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    host_wait(Queue::ends_on(resolved({kType, device}).index()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    DeviceMemory::instance().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "Event device index ", device,
                " does not match recording stream's device index ", stream.device_index());
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {Queue::of(stream).end()};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) Queue::of(stream).follow(static_cast<Event*>(event)->mark);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) host_wait(static_cast<Event*>(event)->mark);
  }
  // To ask twice is to wait, for a thread that gives the device work.
  bool queryEvent(void* given) const override {
    auto* event = static_cast<Event*>(given);
    if (event == nullptr || event->mark.is_reached()) return true;
    if (has_launched && ++event->polls == 2) {
      ++host_waits;
      event->mark.queue->hurry(event->mark.count);
    }
    return false;
  }
};

// As CUDA's, its state is a seed and an offset on the host, which a launch moves on at once.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device)
      : GeneratorImpl(resolved(device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_[0];
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(state_));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(state_));
    return state.getIntrusivePtr();
  }

  at::Generator for_one_launch() {
    const Lock lock(mutex_);
    state_[1] += 4;
    return at::detail::createCPUGenerator(
        c10::twang_mix64(c10::twang_mix64(state_[0]) + state_[1]));
  }

  static const at::Generator& of(c10::Device device) {
    static const auto* const all = [] {
      auto* generators = new std::vector<at::Generator>;
      for (c10::DeviceIndex i = 0; i < kDevices; ++i) {
        generators->push_back(at::make_generator<Generator>(c10::Device(kType, i)));
        generators->back().seed();
      }
      return generators;
    }();
    return (*all)[resolved(device).index()];
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device());
    copy->state_ = state_;
    return copy;
  }

  std::array<uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard on(storage.device());
  c10::DataPtr data = DeviceMemory::instance().allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
    DeviceMemory::instance().copy_data(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return Generator::of({kType, device});
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(c10::Device(kType, device));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const pinned = new PinnedMemory;
    return pinned;
  }
  bool isPinnedPtr(const void* data) const override {
    return PinnedMemory::block_at(data) != nullptr;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace stand_in
