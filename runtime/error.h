#pragma once

#include <stdexcept>

namespace meshgrad {

// Every failure. An error in shapes or layouts is thrown on every rank and can be caught. An error in the data, such as
// an id outside a table, is thrown only by the ranks that hold it; left uncaught, it ends the job.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace meshgrad
