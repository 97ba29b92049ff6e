// The errors of the public API. The bindings turn each into the Python class of the same name.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace anyshard {

struct MismatchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct NoRuleError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct PeerError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

}  // namespace anyshard
