#include "runtime/levels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define ADD_LEVEL(name) levels.insert(levels.begin(), {#name, &name::kKernels})
#define DECLARE_LEVEL(name)      \
  namespace name {               \
  extern const Kernels kKernels; \
  }

namespace lightshard {

DECLARE_LEVEL(portable)
DECLARE_LEVEL(avx2)
DECLARE_LEVEL(avx512)
DECLARE_LEVEL(avx512_vnni)
DECLARE_LEVEL(avx512_bf16)
DECLARE_LEVEL(neon)
DECLARE_LEVEL(neon_dotprod)

std::vector<Level> available_levels() {
  std::vector<Level> levels;
  ADD_LEVEL(portable);
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  ADD_LEVEL(avx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return levels;
  }
  ADD_LEVEL(avx512);
  if (!__builtin_cpu_supports("avx512vnni")) return levels;
  ADD_LEVEL(avx512_vnni);
  // Intel's cores issue this dot product at no more than half the rate of a multiply-add, so it would gain nothing.
  if (__builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel")) ADD_LEVEL(avx512_bf16);
#elif defined(__aarch64__)
  ADD_LEVEL(neon);
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) ADD_LEVEL(neon_dotprod);
#elif defined(__APPLE__)
  ADD_LEVEL(neon_dotprod);
#endif
#endif
  return levels;
}

}  // namespace lightshard
