#include "comm/trace.h"

#include <atomic>

namespace anyshard {
namespace {

std::mutex trace_mutex;
std::atomic<bool> any_running = false;

Trace::List& running_traces() {
  static Trace::List traces;
  return traces;
}

}  // namespace

void Trace::start(std::shared_ptr<Trace> trace) {
  const std::scoped_lock lock(trace_mutex);
  running_traces().push_back(std::move(trace));
  any_running = true;
}

void Trace::stop(const std::shared_ptr<Trace>& trace) {
  const std::scoped_lock lock(trace_mutex);
  std::erase(running_traces(), trace);
  any_running = !running_traces().empty();
}

Trace::List Trace::running() {
  if (!any_running) return {};
  const std::scoped_lock lock(trace_mutex);
  return running_traces();
}

void Trace::add(Entry entry) {
  const std::scoped_lock lock(trace_mutex);
  entries_.push_back(entry);
}

std::vector<Trace::Entry> Trace::entries() {
  const std::scoped_lock lock(trace_mutex);
  return entries_;
}

}  // namespace anyshard
