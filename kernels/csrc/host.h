// The instruction sets and the cache sizes of this CPU.
#pragma once
#include <fstream>
#include <string>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "vectors.h"

namespace NYBBLE_MODULE {

#if defined(__APPLE__)
inline Index system_value(const char* name) {
  int64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}
#endif

// The instruction sets that it can run, best first.
inline std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
    names.push_back("avx512");
  }
  // Every CPU with these two has F16C as well, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
#elif defined(__aarch64__) && defined(__APPLE__)
  if (system_value("hw.optional.arm.FEAT_DotProd")) names.push_back("neon");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

// The size of a core's data cache at level 1 or 2, or 0 if the OS does not say.
inline Index cache_bytes(int level) {
#if defined(__APPLE__)
  return system_value(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize");
#else
  const std::string index = level == 1 ? "index0" : "index2";  // index1 is the instruction cache
  std::ifstream file("/sys/devices/system/cpu/cpu0/cache/" + index + "/size");
  Index kilobytes = 0;
  file >> kilobytes;
  return kilobytes << 10;
#endif
}

// They decide how work is cut up, never the order of a sum. The least values are those of the oldest CPUs with AVX2.
inline const Index kL1Bytes = std::max<Index>(cache_bytes(1), 32 << 10);
inline const Index kL2Bytes = std::max<Index>(cache_bytes(2), 256 << 10);

// How far ahead of its loads a matmul prefetches each stream of weights.
inline const Index kPrefetchBytes = kL1Bytes / 32;

}  // namespace NYBBLE_MODULE
