// Lists the kernels that the emulated card can launch.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace hopper {

// By name. Each takes the address of its one parameter.
std::map<std::string, std::function<void(const void*)>>& kernels();

template <typename Parameter>
bool list_kernel(const char* name, void (*kernel)(const Parameter&)) {
  kernels()[name] = [=](const void* it) { kernel(*static_cast<const Parameter*>(it)); };
  return true;
}

}  // namespace hopper
