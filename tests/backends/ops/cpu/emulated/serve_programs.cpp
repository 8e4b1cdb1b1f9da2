// Runs programs that arrive on standard input, so that the tests can reach kernels built for another architecture.
//
// A request is the number of words and of bytes, the words, a flag for each word that is an offset into the memory, and
// the memory. The answer is the memory afterwards.
#include <cstdio>
#include <string>
#include <vector>

#include "runtime/executor.h"

using namespace lightshard;

template <class T>
bool receive(std::vector<T>& values, Index count) {
  values.resize(count);
  return std::fread(values.data(), sizeof(T), count, stdin) == values.size();
}

int main(int, char** arguments) {
  Executor executor(arguments[1], std::stoi(arguments[2]));
  std::vector<Index> sizes, words, is_offset;
  std::vector<Byte> memory;
  while (receive(sizes, 2) && receive(words, sizes[0]) && receive(is_offset, sizes[0]) && receive(memory, sizes[1])) {
    for (Index i = 0; i < sizes[0]; ++i) words[i] += is_offset[i] * reinterpret_cast<Index>(memory.data());
    executor.run(words.data(), words.size());
    std::fwrite(memory.data(), 1, memory.size(), stdout);
    std::fflush(stdout);
  }
}
