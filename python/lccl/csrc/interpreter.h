// The rules for living inside Python: its GIL, its signals and its exit.
//
// Dropping a tensor, a future or a hook may take the GIL. So no mutex in this module is held
// while one is dropped or called, and that makes each safe to lock with the GIL held.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <future>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "errors.h"
#include "lccl.h"

namespace lccl {

using std::chrono::milliseconds;

// How long a wait goes on before it looks at Python's signals.
constexpr milliseconds kSlice{100};

// Keeps other threads out of Python once it starts to finalise. Python ends a thread that asks for
// the GIL after that by unwinding its stack, which neither Go nor a destructor survives.
class ExitGuard {
 public:
  // Never destroyed: callbacks can still arrive while exit() runs.
  static ExitGuard &instance() {
    static auto *guard = new ExitGuard;
    return *guard;
  }

  // Runs the body of a callback from lccl, or returns false if Python is gone. The caller must
  // then leak whatever could hold a Python object.
  template <typename Body>
  bool admit(lccl_group group, const Body &body) noexcept {
    std::unique_lock lock(mutex_);
    if (closed_ || !Py_IsInitialized()) {
      return false;
    }
    auto entry = running_.emplace(group, PyThread_get_thread_ident());
    lock.unlock();
    try {
      body();
    } catch (const abi::__forced_unwind &) {
      park();
    } catch (const std::exception &error) {
      fprintf(stderr, "lccl: a callback failed: %s\n", error.what());
    } catch (...) {
      fputs("lccl: a callback failed\n", stderr);
    }
    lock.lock();
    running_.erase(entry);
    idle_.notify_all();
    return true;
  }

  // Call without the GIL, which the running callbacks need in order to end.
  void close() {
    if (getpid() != pid_) {
      return;  // A forked child has no callbacks, and may have inherited mutex_ locked.
    }
    auto idle = [this] { return running_.empty(); };
    std::unique_lock lock(mutex_);
    if (!idle_.wait_for(lock, kPatience, idle)) {
      auto stuck = running_;
      lock.unlock();
      for (auto [group, thread] : stuck) {
        // One ends a callback that waits for a peer, the other one that is busy in Python.
        lccl_group_abort(group, "Python is exiting while a callback still runs");
        pybind11::gil_scoped_acquire gil;
        if (thread != PyThread_get_thread_ident()) {
          PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
        }
      }
      lock.lock();
      idle_.wait_for(lock, kPatience, idle);
    }
    closer_ = std::this_thread::get_id();
    closed_ = true;
  }

  bool closed() const { return closed_; }

  // Stops a daemon thread that is about to return to a Python that is gone.
  void holdBack() const {
    if (closed_ && std::this_thread::get_id() != closer_) {
      park();
    }
  }

 private:
  static constexpr std::chrono::seconds kPatience{1};

  [[noreturn]] static void park() {
    for (;;) {
      pause();
    }
  }

  const pid_t pid_ = getpid();
  std::mutex mutex_;
  std::condition_variable idle_;
  // The group and the thread of each callback.
  std::multiset<std::pair<lccl_group, unsigned long>> running_;
  std::thread::id closer_;
  std::atomic<bool> closed_{false};
};

// Surrounds a call that can block. Most of torch's callers have released the GIL already.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil &) = delete;
  WithoutGil &operator=(const WithoutGil &) = delete;

  ~WithoutGil() {
    ExitGuard::instance().holdBack();
    if (state_ != nullptr) {
      PyEval_RestoreThread(state_);
    }
  }

 private:
  PyThreadState *state_;
};

inline unsigned long mainThread = 0;

inline bool handlesSignals() {
  return PyThread_get_thread_ident() == mainThread && Py_IsInitialized();
}

// Runs Python's signal handlers, and throws what they raise.
inline void checkSignals() {
  if (handlesSignals()) {
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw pybind11::error_already_set();
    }
  }
}

// Throws if Ctrl-C has been pressed and has Python's own handler, which looks at nothing.
// Other handlers are left for later.
inline void checkCtrlC() {
  namespace py = pybind11;
  py::gil_scoped_acquire gil;
  // Unlike the module signal, _signal has no Python code, in which those handlers would run.
  auto signals =
      py::reinterpret_borrow<py::object>(PyDict_GetItemString(PyImport_GetModuleDict(), "_signal"));
  if (signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) &&
      PyOS_InterruptOccurred() != 0) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

// The context of an `interrupted` callback through which Ctrl-C stops a call.
class Interruption {
 public:
  static int poll(void *context) {
    try {
      checkSignals();
      return 0;
    } catch (const std::exception &) {
      static_cast<Interruption *>(context)->raised_ = std::current_exception();
      return 1;
    }
  }

  void rethrow() const {
    if (raised_) {
      std::rethrow_exception(raised_);
    }
  }

 private:
  std::exception_ptr raised_;
};

// Returns what `call` does. It may hang, and cannot be cut into slices, so the main thread has
// another make it, which Ctrl-C leaves behind. `call` must therefore own what it uses.
template <typename Call>
auto runInterruptibly(Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  WithoutGil released;
  if (handlesSignals()) {
    try {
      std::thread(std::move(task)).detach();
    } catch (const std::system_error &error) {
      fail<c10::DistBackendError>("cannot start a thread (", error.what(),
                                  "): see ulimit -u and -v, and the cgroup's pids.max");
    }
  } else {
    task();
  }
  while (result.wait_for(kSlice) != std::future_status::ready) {
    checkSignals();
  }
  return result.get();
}

inline void attachToInterpreter() {
  namespace py = pybind11;
  auto thread = py::module_::import("threading").attr("main_thread")();
  mainThread = thread.attr("ident").cast<unsigned long>();
  ExitGuard::instance();

  // atexit drops its handlers' arguments after the last handler has run. Closing the guard then,
  // and not in the handler, leaves futures working in handlers that were registered earlier.
  static bool exiting = false;
  py::capsule lastWord(+[] {
    if (exiting) {
      WithoutGil released;
      ExitGuard::instance().close();
    }
  });
  py::cpp_function handler([](const py::capsule &) { exiting = true; });
  py::module_::import("atexit").attr("register")(handler, lastWord);
}

}  // namespace lccl
