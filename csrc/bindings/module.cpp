#include "bindings/bindings.h"

NB_MODULE(_core, m) {
  using namespace meshfuser;
  nb::set_leak_warnings(false);  // module-level caches outlive the extension at exit
  bind_symbols(m);
  bind_layout(m);
  bind_fusion(m);
  bind_runtime(m);

  m.def("kernel_header", [](const std::string& name) {
    static const std::map<std::string, std::string> headers{
#include "kernel_headers.inc"
    };
    return headers.at(name);
  });
}
