// The floating-point mode in which all results are computed.
#pragma once

#include <cfenv>

namespace peerd {

// Another library may have set the calling thread to flush subnormal numbers, which the workers do not.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace peerd
