// The host tests' assertion.
#pragma once

#include <stdexcept>
#include <string>

#define EXPECT(condition)                                                                  \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      throw std::logic_error(std::string(__FILE__ ":") + std::to_string(__LINE__) + ": " + \
                             #condition);                                                  \
    }                                                                                      \
  } while (false)
