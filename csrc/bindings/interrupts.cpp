// Ctrl-C during a wait. Only the main thread runs Python's signal handlers, and where a backward
// is on autograd's thread for a device, it sleeps until that is done. So that thread has to hear
// the signal itself.
#include <torch/csrc/autograd/graph_task.h>

#include <csignal>

#include "autograd/device_pass.h"
#include "bindings/bindings.h"

namespace anyshard::bindings {
namespace {

unsigned long main_thread = 0;
std::atomic<bool> was_interrupted = false;

// A handler for SIGINT that replaces Python's while any backward pass needs it. A signal that no
// waiting collective has turned into an error is passed on to Python's handler, at the end or when
// another arrives.
class InterruptWatch {
 public:
  InterruptWatch() {
    const std::scoped_lock lock(mutex_);
    if (holders_++ > 0) return;
    sigaction(SIGINT, nullptr, &usual_);
    struct sigaction ours = usual_;
    ours.sa_flags &= ~SA_SIGINFO;
    ours.sa_handler = on_signal;
    sigaction(SIGINT, &ours, nullptr);
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  ~InterruptWatch() {
    const std::scoped_lock lock(mutex_);
    if (--holders_ > 0) return;
    struct sigaction current{};
    sigaction(SIGINT, nullptr, &current);
    if (current.sa_handler == on_signal) sigaction(SIGINT, &usual_, nullptr);
    if (was_interrupted.exchange(false)) PyErr_SetInterrupt();
  }

 private:
  static void on_signal(int /*number*/) {
    if (was_interrupted.exchange(true)) PyErr_SetInterrupt();
  }

  static inline std::mutex mutex_;
  static inline int holders_ = 0;
  static inline struct sigaction usual_{};
};

// No watch is needed if the main thread is free, since it then handles the signal itself, or if the
// user has installed a handler, which may not want backward to stop.
bool needs_watch() {
  if (PyThread_get_thread_ident() == main_thread) return false;
  const py::gil_scoped_acquire gil;
  const py::module_ signal = py::module_::import("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return false;
  const py::object frames = py::module_::import("sys").attr("_current_frames")();
  const py::object frame = frames.attr("get")(main_thread);
  return !frame.is_none() &&
         frame.attr("f_code").attr("co_name").cast<std::string>() == "_engine_run_backward";
}

}  // namespace

void bind_interrupts() {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  watch_interrupts = []() -> std::shared_ptr<void> {
    return needs_watch() ? std::make_shared<InterruptWatch>() : nullptr;
  };
  check_interrupt = [] {
    const bool was_heard = was_interrupted && torch::autograd::get_current_graph_task_id() >= 0 &&
                           was_interrupted.exchange(false);
    if (!was_heard && PyThread_get_thread_ident() != main_thread) return;
    const py::gil_scoped_acquire gil;
    if (was_heard) PyErr_SetNone(PyExc_KeyboardInterrupt);
    if (was_heard || PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  rethrow_if_interrupt = [] {
    try {
      throw;
    } catch (const py::error_already_set&) {
      throw;
    } catch (...) {  // NOLINT(bugprone-empty-catch): the caller keeps it
    }
  };
}

}  // namespace anyshard::bindings
