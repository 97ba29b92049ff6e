// The record behind anyshard.trace().
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace anyshard {

class Trace {
 public:
  using Entry = std::pair<const char*, int64_t>;  // the collective, and the bytes received
  using List = std::vector<std::shared_ptr<Trace>>;

  // Traces belong to the process and not to a thread, since backward may run on another.
  static void start(std::shared_ptr<Trace> trace);
  static void stop(const std::shared_ptr<Trace>& trace);
  static List running();

  void add(Entry entry);
  [[nodiscard]] std::vector<Entry> entries();

 private:
  std::vector<Entry> entries_;
};

}  // namespace anyshard
