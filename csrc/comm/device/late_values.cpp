#include "comm/device/late_values.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <thread>

#include "kernels/device_fingerprint.h"

namespace anyshard {
namespace {

// One mutex for all LateValues, since several may derive from the same sources.
std::mutex& late_mutex() {
  static auto* const mutex = new std::mutex;
  return *mutex;
}

}  // namespace

LateValues::LateValues(const at::Tensor& x)
    : stream_(c10::impl::VirtualGuardImpl(x.device().type()).getStream(x.device())),
      outline_(outline_of(x)),
      rows_(fingerprint_rows(x)) {}

LateValues::LateValues(std::vector<LatePtr> sources, Derive derive)
    : stream_(sources[0]->stream_), sources_(std::move(sources)), derive_(std::move(derive)) {}

void LateValues::list_unfetched(std::vector<LateValues*>& found) {
  if (std::exchange(is_fetched_, true)) return;
  if (rows_.defined()) found.push_back(this);
  for (const LatePtr& source : sources_) source->list_unfetched(found);
}

void LateValues::fetch(c10::ArrayRef<LatePtr> all) {
  const c10::InferenceMode no_history;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks | c10::autocast_dispatch_keyset);
  const std::scoped_lock lock(late_mutex());
  std::vector<LateValues*> rest;
  for (const LatePtr& each : all) each->list_unfetched(rest);
  while (!rest.empty()) {
    const c10::Stream stream = rest[0]->stream_;
    const auto here = std::ranges::partition(rest, [&](auto* x) { return x->stream_ != stream; });
    std::vector<at::Tensor> parts;
    for (const LateValues* each : here) parts.push_back(each->rows_);
    const c10::StreamGuard on(stream);
    const at::Tensor rows = parts.size() == 1 ? parts[0] : at::cat(parts);
    const at::Tensor pinned =
        at::empty(rows.sizes(), at::TensorOptions(at::kLong).pinned_memory(true));
    pinned.copy_(rows, /*non_blocking=*/true);
    const auto arrival = std::make_shared<c10::Event>(stream.device_type());
    arrival->record(stream);
    int64_t first = 0;
    for (LateValues* each : here) {
      each->rows_ = pinned.narrow(0, first, each->rows_.size(0));
      each->arrival_ = arrival;
      first += each->rows_.size(0);
    }
    rest.erase(here.begin(), here.end());
  }
}

bool LateValues::resolve() {
  if (values_) return true;
  if (rows_.defined()) {
    if (!arrival_ || !arrival_->query()) return false;
    values_ = {fingerprint_from(std::exchange(rows_, {}), outline_)};
    arrival_.reset();
    return true;
  }
  std::vector<Values> given;
  for (const LatePtr& source : sources_) {
    if (!source->resolve()) return false;
    given.push_back(*source->values_);
  }
  values_ = std::exchange(derive_, nullptr)(given);
  sources_.clear();
  return true;
}

std::optional<LateValues::Values> LateValues::if_arrived() {
  const std::scoped_lock lock(late_mutex());
  resolve();
  return values_;
}

// Polls the event. Blocking on it would miss Ctrl-C and the loss of another rank.
LateValues::Values LateValues::await(c10::function_ref<void()> check) {
  using std::chrono::microseconds;
  for (microseconds pause(10);; pause = std::min(pause + (pause / 4), microseconds(1000))) {
    if (const std::optional<Values> values = if_arrived()) return *values;
    check();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace anyshard
