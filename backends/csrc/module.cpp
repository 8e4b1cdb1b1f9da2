// The Python face of the kernels. Memory belongs to Python and arrives as addresses.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "runtime/executor.h"
#include "runtime/levels.h"

namespace nb = nanobind;
using namespace lightshard;

NB_MODULE(_kernels, module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  // An engine's thread may still hold its executor when the interpreter ends.
  nb::set_leak_warnings(false);

  module.def("levels", [] {
    nb::list names;
    for (const Level& level : available_levels()) names.append(level.name);
    return names;
  });
  module.def("packed_row_bytes", [](Index format, Index inputs) {
    return layout_of(static_cast<Format>(format)).bytes(divide_up(inputs, kBlock));
  });

  nb::class_<Executor>(module, "Executor")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", &Executor::lanes)
      .def(
          "run",
          [](Executor& self, std::uintptr_t words, Index count) {
            self.run(reinterpret_cast<const Index*>(words), count);
          },
          WithoutGil())
      .def(
          "measure_reading",
          [](Executor& self, std::uintptr_t data, Index bytes) {
            return self.measure_reading(reinterpret_cast<const Byte*>(data), bytes);
          },
          WithoutGil())
      .def("measure_arithmetic", &Executor::measure_arithmetic, WithoutGil());
}
